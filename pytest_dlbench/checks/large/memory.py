"""How much memory the check allows itself."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from pytest_dlbench.adapter import is_out_of_memory
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.examples import element_count
from pytest_dlbench.host_memory import available_memory, failing_beyond

# Each element of an argument is held as values, tensors and gradients on both sides, with an
# output and an upstream gradient to match, and the truth is in float64.
HOST_BYTES_PER_ELEMENT = 96
# So few always fit, and asking the system takes longer than comparing them.
_SURELY_FITS = 2**20
# Of what the host has available. The rest is left to other processes.
_SHARE = 0.75
# A guarded call on repeated blocks was measured to hold its arguments twelve times over.
_COPIES = 12


def fits_on_host(elements: int) -> bool:
    """Whether an example of so many elements can be checked with NumPy."""
    return elements <= _SURELY_FITS or elements * HOST_BYTES_PER_ELEMENT <= available_memory()


def has_room_for_copies(case: Case) -> bool:
    """Whether the arguments fit several times over, as guards and kept results need.

    On a GPU, the guarded call says for itself if they do not.
    """
    elements = element_count(case.arguments, case.timed.sizes)
    needed = _COPIES * elements * case.cell.element_bytes
    return case.cell.device != "cpu" or needed <= _SHARE * available_memory()


@contextmanager
def within_memory(
    case: Case, share: float = _SHARE, most_bytes: float = math.inf
) -> Iterator[None]:
    """Running out of memory, on any device and in any framework, raises `MemoryError`."""
    try:
        with failing_beyond(share, most_bytes) if case.cell.device == "cpu" else nullcontext():
            yield
    except Exception as error:
        if is_out_of_memory(case.adapter, error):
            raise MemoryError from None
        raise
