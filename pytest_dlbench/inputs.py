"""How a test describes the tensors to generate."""

import math
from dataclasses import KW_ONLY, dataclass
from numbers import Integral

from pytest_dlbench.errors import DlbenchError, unknown

FLOAT_DTYPES = ("fp32", "fp16", "bf16")
INTEGER_DTYPES = ("int64", "int32", "int16", "int8", "uint8")
LAYOUTS = ("contiguous", "transposed", "sliced", "padded", "expanded", "channels_last")


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1


@dataclass(frozen=True)
class Dim:
    """A dimension that is timed at `size` and that the check also redraws.

    Drawn sizes are multiples of `multiple_of` from `min` to `max`. `max` defaults to `size`.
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
            if not _is_count(getattr(self, field)):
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


def _is_size(value: object) -> bool:
    return isinstance(value, Dim) or _is_count(value)


@dataclass(frozen=True, init=False)
class Input:
    """A tensor to generate. A plain int is a fixed dimension.

    By default it is floating point in the test's precision, standard normal, and differentiated.

    Args:
        low, high: The range of the values. Every value that the check draws stays inside it.
        integers: Draw indices or labels from 0 up to, but not including, this int or `Dim`.
        ignore: With `integers`, a value that marks entries to ignore, such as -100.
        mask: Draw booleans.
        dtype: Keep this dtype whatever the test's precision is.
        grad: False for a floating-point input that has no gradient, such as a target.
        layout: The memory layout that is timed.
    """

    dims: tuple[Dim | int, ...]
    low: float | None
    high: float | None
    integers: Dim | int | None
    ignore: int | None
    mask: bool
    dtype: str | None
    grad: bool
    layout: str

    def __init__(
        self,
        *dims: Dim | int,
        low: float | None = None,
        high: float | None = None,
        integers: Dim | int | None = None,
        ignore: int | None = None,
        mask: bool = False,
        dtype: str | None = None,
        grad: bool = True,
        layout: str = "contiguous",
    ) -> None:
        # A frozen dataclass refuses plain assignments.
        self.__dict__.update(
            dims=dims,
            low=low,
            high=high,
            integers=integers,
            ignore=ignore,
            mask=mask,
            dtype=dtype,
            grad=grad,
            layout=layout,
        )
        self._validate()

    @property
    def floating(self) -> bool:
        return self.integers is None and not self.mask

    def with_dims(self, *dims: Dim | int) -> "Input":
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
        if self.dtype is not None and self.dtype not in self._possible_dtypes():
            raise unknown("dtype for this Input", self.dtype, self._possible_dtypes())
        if self.layout not in LAYOUTS:
            raise unknown("layout", self.layout, LAYOUTS)

    def _validate_range(self) -> None:
        bounds = [bound for bound in (self.low, self.high) if bound is not None]
        if sum((bool(bounds), self.integers is not None, self.mask)) > 1:
            raise DlbenchError("An Input takes a range (low, high), integers or mask: choose one.")
        if not all(map(math.isfinite, bounds)) or (len(bounds) == 2 and bounds[0] >= bounds[1]):
            raise DlbenchError(
                f"Input(low={self.low}, high={self.high}): give finite bounds with low below high."
            )

    def _validate_integers(self) -> None:
        if self.integers is not None and not _is_size(self.integers):
            raise DlbenchError(
                f"Input(integers={self.integers!r}): give the number of possible values, "
                "an int or a Dim, as in integers=10 for labels from 0 to 9."
            )
        if self.ignore is not None and self.integers is None:
            raise DlbenchError("Input(ignore=...) marks ignored labels, so it needs integers=.")

    def _possible_dtypes(self) -> tuple[str, ...]:
        if self.mask:
            return ("bool",)
        return FLOAT_DTYPES if self.floating else INTEGER_DTYPES
