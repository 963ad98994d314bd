"""How a test describes the arguments to generate."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import mul
from typing import Any, NamedTuple

from pytest_dlbench.dims import Dim, DimExpression, Size, is_count, is_int, timed_size, written
from pytest_dlbench.errors import DlbenchError, unknown

__all__ = ["Choice", "Derived", "Dim", "Input", "Offsets"]

FP8_DTYPES = ("fp8_e4m3", "fp8_e5m2")
FLOAT_DTYPES = ("fp32", "fp16", "bf16", *FP8_DTYPES)
# The least value of each, and the first that is too large.
INTEGER_DTYPES = {
    "int64": (-(2**63), 2**63),
    "int32": (-(2**31), 2**31),
    "int16": (-(2**15), 2**15),
    "int8": (-(2**7), 2**7),
    "uint8": (0, 2**8),
}
LAYOUTS = ("contiguous", "transposed", "sliced", "padded", "expanded", "channels_last")


class SizeRule(NamedTuple):
    """Sizes are possible only if `least` is no more than `most`. `why` has a place for each."""

    least: Size
    most: Size
    why: str


def _is_size(value: object) -> bool:
    return isinstance(value, Dim | DimExpression) or is_count(value)


@dataclass(frozen=True, init=False)
class Input:
    """A tensor to generate. A plain int is a fixed dimension.

    By default it is floating point in the test's precision, standard normal, and differentiated.

    Args:
        low, high: The range of the values. Every value that the check draws stays inside it.
        integers: Draw integers from `low`, or else 0, up to but not including this int or `Dim`.
        distinct: With `integers`, draw no value twice, as for the slots of a cache.
        ignore: With `integers`, a value that marks entries to ignore, such as -100.
        mask: Draw booleans.
        dtype: Keep this dtype whatever the test's precision is, such as "fp8_e4m3" or "int32".
        grad: False for a floating-point input that has no gradient, such as a target. That is the
            default for 8-bit floats.
        layout: The memory layout that is timed.
    """

    dims: tuple[Size, ...]
    low: float | None
    high: float | None
    integers: Size | None
    distinct: bool
    ignore: int | None
    mask: bool
    dtype: str | None
    grad: bool
    layout: str

    def __init__(
        self,
        *dims: Size,
        low: float | None = None,
        high: float | None = None,
        integers: Size | None = None,
        distinct: bool = False,
        ignore: int | None = None,
        mask: bool = False,
        dtype: str | None = None,
        grad: bool | None = None,
        layout: str = "contiguous",
    ) -> None:
        # A frozen dataclass refuses plain assignments.
        self.__dict__.update(
            dims=dims,
            low=low,
            high=high,
            integers=integers,
            distinct=distinct,
            ignore=ignore,
            mask=mask,
            dtype=dtype,
            grad=dtype not in FP8_DTYPES if grad is None else grad,
            layout=layout,
        )
        self._validate()

    @property
    def floating(self) -> bool:
        return self.integers is None and not self.mask

    @property
    def has_structure(self) -> bool:
        """Whether its elements depend on each other, so that they cannot be repeated or cut."""
        return self.distinct

    def size_rules(self) -> Iterator[SizeRule]:
        for dim in self.dims:
            if isinstance(dim, DimExpression):
                yield SizeRule(1, dim, f"its size {written(dim)} is {{1}}, and must be at least 1")
        if self.integers is None:
            return
        low = int(self.low or 0)
        yield SizeRule(low + 1, self.integers, f"no integer from {low} up is below {{1}}")
        dtype = self.dtype or "int64"
        too_large = INTEGER_DTYPES[dtype][1]
        yield SizeRule(self.integers, too_large, f"{dtype} cannot hold all integers below {{0}}")
        if self.distinct:
            count: Size = reduce(mul, self.dims, 1)
            why = "it needs {0} distinct integers, and its range has only {1}"
            yield SizeRule(count, self.integers - low, why)

    def with_dims(self, *dims: Size) -> "Input":
        """The same input with other dimensions."""
        return Input(*dims, **{name: value for name, value in vars(self).items() if name != "dims"})

    def _validate(self) -> None:
        for dim in self.dims:
            if not _is_size(dim):
                raise DlbenchError(
                    f"Input got the dimension {dim!r}. Give each dimension as its own argument, "
                    "a Dim or an int of at least 1: Input(ROWS, 64)."
                )
        self._validate_range()
        self._validate_integers()
        if self.integers is not None:
            self._validate_named_integers()
        if self.dtype is not None and self.dtype not in self._possible_dtypes():
            raise unknown("dtype for this Input", self.dtype, self._possible_dtypes())
        if self.layout not in LAYOUTS:
            raise unknown("layout", self.layout, LAYOUTS)
        if self.distinct and self.layout == "expanded":
            raise DlbenchError("An expanded Input repeats its values, so it cannot be distinct.")
        self._require_possible()

    def _require_possible(self) -> None:
        for rule in self.size_rules():
            least, most = timed_size(rule.least), timed_size(rule.most)
            if least > most:
                kind = type(self).__name__
                why = rule.why.format(least, most)
                raise DlbenchError(
                    f"This {kind} is impossible: {why}. Change the sizes or the range."
                )

    def _validate_range(self) -> None:
        bounds = [bound for bound in (self.low, self.high) if bound is not None]
        has_range = self.high is not None or (self.low is not None and self.integers is None)
        if sum((has_range, self.integers is not None, self.mask)) > 1:
            raise DlbenchError(
                "An Input takes a range (low, high), integers or mask: choose one. "
                "For a range of integers, write Input(..., integers=HIGH, low=LOW)."
            )
        if not all(map(math.isfinite, bounds)) or (len(bounds) == 2 and bounds[0] >= bounds[1]):
            raise DlbenchError(
                f"Input(low={self.low}, high={self.high}): give finite bounds with low below high."
            )

    def _validate_integers(self) -> None:
        is_end_of_range = self.low is not None and is_int(self.integers)
        if self.integers is not None and not (_is_size(self.integers) or is_end_of_range):
            raise DlbenchError(
                f"Input(integers={self.integers!r}): give the number of possible values, "
                "an int or a Dim, as in integers=10 for labels from 0 to 9."
            )
        if self.ignore is not None and self.integers is None:
            raise DlbenchError("Input(ignore=...) marks ignored labels, so it needs integers=.")
        if self.distinct and self.integers is None:
            raise DlbenchError("Input(distinct=True) is for indices, so it needs integers=.")

    def _validate_named_integers(self) -> None:
        least, too_large = INTEGER_DTYPES.get(self.dtype or "", INTEGER_DTYPES["int64"])
        for name, value in (("low", self.low), ("ignore", self.ignore)):
            if value is not None and not (is_int(value) and least <= value < too_large):
                raise DlbenchError(
                    f"Input({name}={value!r}): give an int that {self.dtype or 'int64'} can hold."
                )
        end = self.integers
        if isinstance(end, Dim) and end.size <= too_large < end.largest:
            raise DlbenchError(
                f"{self.dtype or 'int64'} cannot hold all integers below {end.largest}, "
                f"the max of {end.name}. Use a wider dtype, or a smaller max."
            )

    def _possible_dtypes(self) -> tuple[str, ...]:
        if self.mask:
            return ("bool",)
        return FLOAT_DTYPES if self.floating else tuple(INTEGER_DTYPES)


@dataclass(frozen=True, init=False)
class Offsets(Input):
    """`segments + 1` ascending int32 values from 0 to `total`, as in `cu_seqlens`.

    Even segments are timed, and the check also draws empty and very uneven ones. Each has at least
    `min_length`. Equal `Offsets` in one call have equal values.
    """

    segments: Size
    total: Size
    min_length: int

    def __init__(self, segments: Size, total: Size, min_length: int = 0) -> None:
        if not (_is_size(segments) and _is_size(total) and is_int(min_length) and min_length >= 0):
            raise DlbenchError(
                f"Offsets({segments!r}, {total!r}, min_length={min_length!r}): give the number of "
                "segments and their total length, each a Dim or an int of at least 1, and a "
                "min_length of 0 or more."
            )
        self.__dict__.update(segments=segments, total=total, min_length=min_length)
        super().__init__(segments + 1, integers=total + 1, dtype="int32")

    @property
    def has_structure(self) -> bool:
        return True

    def size_rules(self) -> Iterator[SizeRule]:
        yield SizeRule(1, self.segments, "it has {1} segments, and needs at least 1")
        why = (
            f"its segments of at least {self.min_length} need {{0}} in all, and the total is {{1}}"
        )
        yield SizeRule(self.segments * self.min_length, self.total, why)
        yield from super().size_rules()


@dataclass(frozen=True, init=False, eq=False)
class Choice:
    """An argument with several values. The first is timed.

    The check tries every value, and every pair of values of two choices. One `Choice` that is used
    twice has the same value in both places.
    """

    values: tuple[Any, ...]

    def __init__(self, timed: Any, *others: Any) -> None:
        self.__dict__.update(values=(timed, *others))
        if any(isinstance(value, Choice) for value in self.values):
            raise DlbenchError("A Choice holds another Choice. List all the values in one.")


@dataclass(frozen=True, init=False, eq=False)
class Derived:
    """An argument that `fn(*sources)` makes off the clock, such as a table or packed weights.

    Args:
        fn: Returns a tensor, a plain value, or a container or object that holds tensors.
        sources: `fn` gets a tensor for an `Input`, an int for a `Dim`, and other values as they
            are. One `Input` has the same values in every `Derived`, and in its first place as an
            argument.
        grad: Whether the floating-point tensors that it makes are differentiated.
    """

    fn: Callable[..., Any]
    sources: tuple[Any, ...]
    grad: bool

    def __init__(self, fn: Callable[..., Any], *sources: Any, grad: bool = False) -> None:
        if not callable(fn):
            raise DlbenchError(
                f"Derived got {type(fn).__name__} where a function belongs. "
                "Write Derived(fn, x), not Derived(fn(x))."
            )
        self.__dict__.update(fn=fn, sources=sources, grad=grad)
