"""A test's parameters as plain values, which a table, a plot and a spreadsheet can all show."""

import math
from collections.abc import Mapping
from enum import Enum
from numbers import Integral, Real

from pytest_dlbench.dims import Dim
from pytest_dlbench.results.records import ParamValue

# The parameters that an identity has as fields of its own.
CELL_PARAMS = ("dl_framework", "dl_device", "dl_precision", "dl_phase", "dl_mode")
_LONGEST_TEXT = 60


def plain(value: object, otherwise: str) -> ParamValue:
    """A number stays one, and a shape becomes "128×1024". `otherwise` is for any other object."""
    if isinstance(value, Enum):
        return value.name
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Dim):
        return value.size
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real) and math.isfinite(value):
        return float(value)
    if isinstance(value, str):
        return str(value)
    text = _text(value)
    is_readable = " at 0x" not in text and "<lambda>" not in text and "\n" not in text
    return text if text and is_readable and len(text) <= _LONGEST_TEXT else otherwise


def from_entry(params: Mapping[str, object]) -> dict[str, ParamValue]:
    """From pytest-benchmark's own record of them, in which an object is its `repr`."""
    return {
        name.removeprefix("dl_"): plain(value, str(value))
        for name, value in params.items()
        if name not in CELL_PARAMS
    }


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _text(value: object) -> str:
    if isinstance(value, tuple | list) and value and all(map(is_number, value)):
        return "×".join(map(str, value))
    if isinstance(value, dict):
        return ", ".join(f"{name}={plain(item, '<lambda>')}" for name, item in value.items())
    name = getattr(value, "__name__", None)
    if isinstance(name, str):
        return name
    # Printing a tensor would wait for its device.
    return "" if hasattr(value, "__dlpack__") else str(value)
