"""Shows what NumPy code would do in fp16, while it runs in float32.

NumPy's float16 has no BLAS and sums in float16, so it is slow, and far less exact than a kernel.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from pytest_dlbench.checks.precision import rounded


class RoundedToFp16(np.ndarray):
    """A float32 array whose operations round their results to fp16, as a framework's do.

    So they overflow and underflow where fp16 does. Code that asks for a dtype gets a plain array.
    `np.asarray` gives one too, and unlike `astype` it leaves no trace in `conversions`.
    """

    conversions: list[Any]

    def __array_finalize__(self, parent: Any) -> None:
        self.conversions = getattr(parent, "conversions", [])

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._apply(getattr(ufunc, method), args, kwargs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._apply(func, args, kwargs)

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        self.conversions.append(dtype)
        return np.asarray(self).astype(dtype, *args, **kwargs)

    def _apply(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = fn(*_plain(args), **{name: _plain(value) for name, value in kwargs.items()})
        if kwargs.get("dtype") is not None:
            self.conversions.append(kwargs["dtype"])
            return result
        return self._rounded(result)

    def _rounded(self, result: Any) -> Any:
        if type(result) in (list, tuple):
            return type(result)(map(self._rounded, result))
        if not isinstance(result, np.ndarray | np.generic):
            return result
        if result.dtype == np.float64:
            self.conversions.append(result.dtype)
        if result.dtype != np.float32:
            return result
        array = np.asarray(result)
        if array.flags.writeable:  # In place, since it may be an `out=` or a view.
            array[...] = rounded(array, "fp16")
        return following(array, self.conversions)


def following(array: Any, conversions: list[Any]) -> RoundedToFp16:
    """A view of a float32 array. `conversions` receives each dtype that code converts it to."""
    view: RoundedToFp16 = array.view(RoundedToFp16)
    view.conversions = conversions
    return view


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return np.asarray(value) if isinstance(value, RoundedToFp16) else value
