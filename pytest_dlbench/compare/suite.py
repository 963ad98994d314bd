"""Whether a gate as a whole has passed."""

from collections.abc import Mapping

from pytest_dlbench.results.records import Verdict

_DECIDED = ("same", "faster", "slower")


def fails(verdict: Verdict, strict: bool) -> bool:
    if verdict.regressed or verdict.unproven or verdict.outcome == "not compared":
        return True
    return strict and verdict.outcome not in (*_DECIDED, "new")


def objection(verdicts: Mapping[str, Verdict]) -> str | None:
    """Why the gate cannot pass, even if no benchmark is slower."""
    outcomes = {verdict.outcome for verdict in verdicts.values()}
    if outcomes & set(_DECIDED):
        return None
    if detectable := [v.detectable for v in verdicts.values() if v.detectable is not None]:
        least = min(detectable)
        return (
            f"The gate decided nothing: every comparison was inconclusive, and the smallest "
            f"slowdown that could have been detected was {least:.0%}. Raise the limit, use a "
            "quieter machine, or compare with a commit, which can be run side by side."
        )
    found = (
        f"every benchmark was {' or '.join(sorted(outcomes))}" if outcomes else "nothing was timed"
    )
    return (
        f"The gate compared nothing: {found}. See any failures above, and check the selection. "
        "If the benchmarks changed on purpose, move the baseline forward."
    )
