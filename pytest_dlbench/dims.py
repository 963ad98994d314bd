"""Sizes that the check redraws, and arithmetic on them."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import cast

from pytest_dlbench.errors import DlbenchError

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv}


def is_int(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_count(value: object) -> bool:
    return is_int(value) and cast(int, value) >= 1


class _Arithmetic:
    def __add__(self, other: Size) -> DimExpression:
        return DimExpression(cast(Size, self), "+", other)

    def __radd__(self, other: int) -> DimExpression:
        return DimExpression(other, "+", cast(Size, self))

    def __sub__(self, other: Size) -> DimExpression:
        return DimExpression(cast(Size, self), "-", other)

    def __rsub__(self, other: int) -> DimExpression:
        return DimExpression(other, "-", cast(Size, self))

    def __mul__(self, other: Size) -> DimExpression:
        return DimExpression(cast(Size, self), "*", other)

    def __rmul__(self, other: int) -> DimExpression:
        return DimExpression(other, "*", cast(Size, self))

    def __floordiv__(self, other: Size) -> DimExpression:
        return DimExpression(cast(Size, self), "//", other)

    def __rfloordiv__(self, other: int) -> DimExpression:
        return DimExpression(other, "//", cast(Size, self))

    def __truediv__(self, other: Size) -> DimExpression:
        raise DlbenchError("A size is a whole number, so divide a Dim with // and not with /.")

    def __mod__(self, other: Size) -> DimExpression:
        raise DlbenchError("A Dim takes +, -, * and //. Write a - a // b * b for a % b.")


@dataclass(frozen=True)
class Dim(_Arithmetic):
    """A dimension that is timed at `size` and that the check also redraws.

    Drawn sizes are multiples of `multiple_of` from `min` to `max`. `max` defaults to `size`.
    `+`, `-`, `*` and `//` with ints and other `Dim`s give sizes that follow it.
    """

    name: str
    size: int
    _: KW_ONLY
    min: int = 1
    max: int | None = None
    multiple_of: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise DlbenchError(
                f"A Dim takes a name first, as in Dim('rows', 64): got {self.name!r}."
            )
        for field in ("size", "min", "largest", "multiple_of"):
            if not is_count(getattr(self, field)):
                raise DlbenchError(f"{self!r}: sizes must be whole numbers of at least 1.")
        if not self.min <= self.size <= self.largest or self.size % self.multiple_of:
            raise DlbenchError(
                f"{self!r}: the timed size must lie from min to max and be a multiple of "
                "multiple_of. Change the size or the limit."
            )

    @property
    def largest(self) -> int:
        return self.size if self.max is None else self.max

    def nearest(self, size: int) -> int:
        """The first allowed size from `size` up, or the largest that there is."""
        step = self.multiple_of
        rounded_up = (max(size, self.min) + step - 1) // step
        return min(rounded_up, self.largest // step) * step


@dataclass(frozen=True)
class DimExpression(_Arithmetic):
    """A size that is worked out from `Dim`s, such as `HEADS * DEPTH`."""

    left: Size
    symbol: str
    right: Size

    def __post_init__(self) -> None:
        for operand in (self.left, self.right):
            if not (is_int(operand) or isinstance(operand, Dim | DimExpression)):
                raise DlbenchError(
                    f"A Dim takes {self.symbol} with an int or another Dim, and got {operand!r}."
                )
        if self.symbol == "//" and timed_size(self.right) == 0:
            raise DlbenchError(f"{written(self)} divides by zero. Change the sizes.")

    @property
    def size(self) -> int:
        """The size that is timed."""
        return timed_size(self)


Size = int | Dim | DimExpression


def size_at(size: Size, sizes: Mapping[str, int]) -> int:
    """Its value where each `Dim` has the size given for its name. A division by zero gives 0."""
    if isinstance(size, Dim):
        return sizes[size.name]
    if not isinstance(size, DimExpression):
        return int(size)
    left = size_at(size.left, sizes)
    right = size_at(size.right, sizes)
    if size.symbol == "//" and right == 0:
        return 0
    return int(_OPERATORS[size.symbol](left, right))


def timed_size(size: Size) -> int:
    return size_at(size, {dim.name: dim.size for dim in dims_in(size)})


def dims_in(*sizes: object) -> Iterator[Dim]:
    """Every `Dim` that these sizes depend on. Other values have none."""
    for size in sizes:
        if isinstance(size, Dim):
            yield size
        elif isinstance(size, DimExpression):
            yield from dims_in(size.left, size.right)


def written(size: Size) -> str:
    """Such as "(length + 1) // 2"."""
    if not isinstance(size, DimExpression):
        return size.name if isinstance(size, Dim) else str(size)
    left, right = (
        f"({written(one)})" if isinstance(one, DimExpression) else written(one)
        for one in (size.left, size.right)
    )
    return f"{left} {size.symbol} {right}"
