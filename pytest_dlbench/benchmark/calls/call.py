"""What a test hands to `dlbench`."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any

from pytest_dlbench.benchmark.rivals import require_names
from pytest_dlbench.benchmark.subject import Work
from pytest_dlbench.errors import DlbenchError, unknown
from pytest_dlbench.inputs import FLOAT_DTYPES
from pytest_dlbench.optimizers import Recipe
from pytest_dlbench.settings import LARGEST_TOLERANCE, PHASES, fraction

# The work of the forward pass, or of each phase by name.
Amount = float | Mapping[str, float] | None


@dataclass(frozen=True)
class Call:
    """A callable with its arguments. The other fields are the keywords of `Dlbench.__call__`."""

    fn: Any
    args: Sequence[Any]
    reference: Callable[..., Any] | None = None
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    inplace: bool | Collection[int | str] = False
    order: int = 1
    output_dtype: str | None = None
    tolerance: float | str | None = None
    check: bool = True
    rival: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None
    items: float | None = None
    flops: Amount = None
    bytes: Amount = None
    model: bool | None = None
    recipe: Recipe | None = None
    percentiles: bool = False
    parameters: int | None = None

    def __post_init__(self) -> None:
        if not (self.reference is None or callable(self.reference)):
            raise DlbenchError("reference= takes a function or a module, not its result.")
        _require_rivals(self.rival)
        if self.order not in (1, 2):
            raise DlbenchError(f"order={self.order!r}: gradients are checked to order 1 or 2.")
        _require_tolerance(self.tolerance)
        if not isinstance(self.check, bool):
            raise DlbenchError(f"check={self.check!r}: give True or False.")
        if not isinstance(self.recipe, Recipe | None):
            raise DlbenchError("recipe= takes Recipe(optimizer, clip=).")
        if self.output_dtype not in (None, "fp64", *FLOAT_DTYPES):
            raise unknown("output_dtype", self.output_dtype, ("fp64", *FLOAT_DTYPES))
        _require_positive("items", self.items, self.items)
        _require_amount("flops", self.flops)
        _require_amount("bytes", self.bytes)

    @property
    def allowed_error(self) -> float:
        """`tolerance` as a fraction, which is 0 if none was given."""
        return fraction(self.tolerance) if self.tolerance else 0.0

    def overridden(self, other: "Call") -> "Call":
        """With whatever `other` sets, but for its callable."""
        defaults = vars(Call(other.fn, ()))
        given = {
            name: value
            for name, value in vars(other).items()
            if name not in ("fn", "args") and value != defaults[name]
        }
        return replace(self, args=other.args or self.args, **given)

    def work(self, phase: str) -> Work:
        flops = _by_phase(self.flops).get(phase)
        return Work(self.items, flops, _by_phase(self.bytes).get(phase))


def refuse_keywords(given: Collection[str], function: Callable[..., Any]) -> None:
    """Python's own error would not say where the keywords of the code under test go."""
    if not given:
        return
    name = next(iter(given))
    parameters = inspect.signature(function).parameters.values()
    known = [one.name for one in parameters if one.kind is one.KEYWORD_ONLY]
    raise DlbenchError(
        f"{unknown('keyword', name, known)} Keywords for the function itself go in "
        f"kwargs={{{name!r}: ...}}."
    )


def callable_name(fn: object) -> str:
    """`Norm.apply` goes by its class, and a `partial` by its function."""
    if isinstance(fn, partial):
        return callable_name(fn.func)
    if isinstance(owner := getattr(fn, "__self__", None), type):
        return owner.__name__
    return str(getattr(fn, "__name__", type(fn).__name__))


def flops_by_phase(products: Sequence[int], first_reads_data: bool) -> dict[str, float] | None:
    """From the FLOPs of each product in the forward pass.

    The backward pass of a product is two more, one for each factor. Data needs no gradient.
    """
    if not products:
        return None
    forward = sum(products)
    backward = 2 * forward - (products[0] if first_reads_data else 0)
    return {"forward": forward, "backward": backward, "train": forward + backward}


def _by_phase(amount: Amount) -> Mapping[str, float | None]:
    return amount if isinstance(amount, Mapping) else {"forward": amount}


def _require_rivals(rival: object) -> None:
    require_names(rival)
    if isinstance(rival, Mapping):
        for name, fn in rival.items():
            if not callable(fn):
                raise DlbenchError(
                    f"The rival {name!r} is {type(fn).__name__}, where a function or a module "
                    "belongs. Give the function itself, or leave the rival out of the dict."
                )
    elif not (rival is None or callable(rival)):
        raise DlbenchError("rival= takes a function or a module, not its result.")


def _require_tolerance(tolerance: float | str | None) -> None:
    if tolerance is None:
        return
    try:
        allowed = fraction(tolerance)
    except ValueError as error:
        raise DlbenchError(f"tolerance=: {error}.") from None
    if allowed > LARGEST_TOLERANCE:
        raise DlbenchError(
            f"tolerance=: more than {LARGEST_TOLERANCE:.0%} would let a wrong answer pass."
        )


def _require_amount(keyword: str, amount: Amount) -> None:
    for phase, value in _by_phase(amount).items():
        if phase not in PHASES:
            raise unknown(f"phase in {keyword}=", phase, PHASES)
        _require_positive(keyword, value, amount)


def _require_positive(keyword: str, value: object, as_given: object) -> None:
    if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise DlbenchError(f"{keyword}={as_given!r}: give a positive number.")
