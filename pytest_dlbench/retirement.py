"""Whether this process can still give a test a fair run.

It is *retired* once its GPU is lost or has been changed for good. The plugin then runs the
remaining tests in new processes. Every pytest run loads this module, so it imports next to nothing.
"""

import re

# CUDA's words for the errors after which each of its calls fails until the process ends. torch adds
# a hint about "device-side assertions" to every error, so that phrase alone says nothing.
_LOST_DEVICE = (
    "(?s)CUDA.*(illegal memory access|illegal instruction was|misaligned address"
    "|device-side assert triggered|unspecified launch failure|hardware stack error"
    "|invalid program counter|global/shared address space|launch timed out|uncorrectable ECC)"
)

_is_retired = False


def retire() -> None:
    global _is_retired
    _is_retired = True


def is_retired() -> bool:
    return _is_retired


def lost_device_error(error: BaseException | None) -> BaseException | None:
    """The earliest error which says that the GPU is lost, among this one and its causes."""
    earliest = None
    while error is not None:
        if isinstance(error, Exception) and re.search(_LOST_DEVICE, str(error)):
            earliest = error
        error = error.__cause__ or error.__context__
    return earliest
