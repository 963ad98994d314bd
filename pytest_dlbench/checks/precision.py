"""What each number format can hold, and how close correct code comes in it."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.inputs import FP8_DTYPES


@dataclass(frozen=True)
class Format:
    """The properties of one floating-point format.

    Attributes:
        numpy: NumPy's own type for it, or else the name of that in ml_dtypes.
        epsilon: The gap between 1 and the next number.
        floor: The relative error that is always allowed. Half precisions get two epsilons. fp32
            gets 256, which admits fast exponentials and sums in any order, yet is a seventh of
            what a single rounding to fp16 costs. float64 gets fp32's, which allows for code that
            takes float64 and computes in fp32 inside. Nothing is computed in 8 bits, so those get
            the half epsilon that storing a result costs at most.
        smallest: The smallest step that is sure to be kept.
        largest: The largest finite number, rounded down.
    """

    numpy: Any
    epsilon: float
    floor: float
    smallest: float
    largest: float


FORMATS = {
    "fp64": Format(np.float64, 2**-52, 2**-15, 2**-1022, 1.7e308),
    "fp32": Format(np.float32, 2**-23, 2**-15, 2**-126, 3.4e38),
    "tf32": Format(np.float32, 2**-10, 2**-9, 2**-126, 3.4e38),
    "fp16": Format(np.float16, 2**-10, 2**-9, 2**-24, 65504.0),
    "bf16": Format("bfloat16", 2**-7, 2**-6, 2**-126, 3.3e38),
    "fp8_e4m3": Format("float8_e4m3fn", 2**-3, 2**-4, 2**-9, 448.0),
    "fp8_e5m2": Format("float8_e5m2", 2**-2, 2**-3, 2**-16, 57344.0),
}
FORMATS["autocast"] = FORMATS["bf16"]


def scalar_type(dtype: str) -> Any:
    """The NumPy type that rounds as `dtype` does."""
    # ml_dtypes is imported only when needed, since that takes almost as long as importing torch.
    kind = FORMATS[dtype].numpy
    return getattr(import_module("ml_dtypes"), kind) if isinstance(kind, str) else kind


def rounded(array: Array, dtype: str) -> Array:
    """The nearest values that `dtype` holds. They are carried in float32 at least."""
    if dtype in FP8_DTYPES:
        array = np.clip(array, -FORMATS[dtype].largest, FORMATS[dtype].largest)
    carrier = np.float64 if dtype == "fp64" else np.float32
    return np.asarray(array, scalar_type(dtype)).astype(carrier, copy=False)


def coarsest(*names: str) -> str:
    """The format with the largest epsilon, of those that code computes in. Others are ignored."""
    computed = (name for name in names if name in FORMATS and name not in FP8_DTYPES)
    return max(computed, key=lambda name: FORMATS[name].epsilon)


def wider_first(dtype: str) -> list[str]:
    """The dtypes to try for an exact answer, ending with `dtype` itself."""
    return list(dict.fromkeys(["fp64", "fp32", dtype]))
