"""Which card CUDA means by "cuda0".

NVML ignores CUDA_VISIBLE_DEVICES and has an order of its own, so the driver is asked for a UUID.
"""

import ctypes
import os
import sys
import uuid
from functools import cache

_NO_DEVICE = 100
_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


class Unavailable(Exception):
    """A reading that the driver or NVML cannot give. Its message is saved as the reason."""

    def __init__(self, cause: str, function: str | None = None) -> None:
        super().__init__(f"{function}: {cause}" if function else cause)
        self.cause = cause
        self.function = function


@cache
def _uuids() -> list[str] | str:
    """The UUIDs, or why there are none. `cache` would not remember an exception."""
    try:
        cuda = ctypes.CDLL(_LIBRARY)
    except OSError:
        return f"no NVIDIA driver is installed ({_LIBRARY} cannot be loaded)"
    count = ctypes.c_int()
    if status := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return [] if status == _NO_DEVICE else f"the NVIDIA driver gave error {status} on starting"
    # Only the second version tells the slices of a MIG card apart.
    uuid_of = getattr(cuda, "cuDeviceGetUuid_v2", None) or cuda.cuDeviceGetUuid
    found = []
    for ordinal in range(count.value):
        device = ctypes.c_int()
        raw = ctypes.create_string_buffer(16)
        if status := cuda.cuDeviceGet(ctypes.byref(device), ordinal) or uuid_of(raw, device):
            return f"the NVIDIA driver gave error {status} for device {ordinal}"
        found.append(str(uuid.UUID(bytes=raw.raw)))
    return found


def uuids() -> list[str]:
    """Those of the cards that CUDA may use, in its order, and without NVML's prefix."""
    if isinstance(found := _uuids(), str):
        raise Unavailable(found)
    return found


def why_no_gpu() -> str:
    """The likely reason why a framework sees no GPU, or too few."""
    try:
        count = len(uuids())
    except Unavailable as reason:
        return str(reason)
    if count:
        return f"the driver has {count}, so the framework may be a build without CUDA"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return "the driver finds no GPU"
    return f"the driver finds no GPU with CUDA_VISIBLE_DEVICES={visible!r}"
