"""Power is the smallest relative error in a gradient that a comparison would have caught."""

from collections.abc import Collection

# With worse power, a comparison says little: its gradient cancels, underflows or is random. The
# value is empirical.
POOR_POWER = 0.25
# A kernel's check has to catch a gradient that is this far off, or it is too blunt to pass.
BLUNT = 0.1


def useful_powers(powers: Collection[float]) -> list[float] | None:
    """Those that are not poor. None if most of them are, so that too little was shown."""
    useful = [power for power in powers if power < POOR_POWER]
    return None if len(useful) < len(powers) / 2 else useful
