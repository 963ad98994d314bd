"""What a test hands to `dlbench`."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

from pytest_dlbench.checks.step import Step
from pytest_dlbench.errors import DlbenchError, unknown
from pytest_dlbench.inputs import FLOAT_DTYPES
from pytest_dlbench.optimizers import Recipe
from pytest_dlbench.results.records import Training
from pytest_dlbench.settings import PHASES, fraction

Amount = float | Mapping[str, float] | None


@dataclass(frozen=True)
class Call:
    """A callable with its arguments. The other fields are `dlbench`'s keywords.

    Attributes:
        reference: What `fn` should equal: a function or module of its framework, or NumPy code.
        kwargs: Keyword arguments for `fn` and the reference.
        inplace: What `fn` overwrites on purpose: positions, keywords and "upstream", or True.
        order: 2 checks second-order gradients too.
        output_dtype: For an operator that returns another dtype than it is given.
        tolerance: For a deliberate approximation: the relative error to allow.
        check: False times it unchecked, and says so wherever the result appears.
        rival: Another implementation, checked at the timed shape and timed in alternation.
        items: How many items a call handles.
        flops, bytes: The work of the forward pass, or of each phase by name.
        model: Whether to check it as a deep network. By default its number of layers decides.
        recipe: The optimizer of the `train` phase.
        percentiles: Time at least 100 calls one by one, and give their percentiles.
        parameters: Their count, for code whose weights dlbench cannot see.
        train: No keyword, but what `dlbench.fit` does with the checked step.
    """

    fn: Any
    args: Sequence[Any]
    reference: Callable[..., Any] | None = None
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    inplace: bool | Collection[int | str] = False
    order: int = 1
    output_dtype: str | None = None
    tolerance: float | str | None = None
    check: bool = True
    rival: Callable[..., Any] | None = None
    items: float | None = None
    flops: Amount = None
    bytes: Amount = None
    model: bool | None = None
    recipe: Recipe | None = None
    percentiles: bool = False
    parameters: int | None = None
    train: Callable[[Step, Callable[[str], None]], Training] | None = None

    @classmethod
    def of(
        cls, fn: Any, args: Sequence[Any], options: Mapping[str, Any], known: Collection[str] = ()
    ) -> "Call":
        known = known or [n for n in cls.__dataclass_fields__ if n not in ("fn", "args", "train")]
        for name in options:
            if name not in known:
                raise DlbenchError(
                    f"{unknown('keyword', name, known)} Keywords for the function itself go in "
                    f"kwargs={{{name!r}: ...}}."
                )
        return cls(fn, args, **options)

    def __post_init__(self) -> None:
        for name in ("reference", "rival"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise DlbenchError(f"{name}= takes a function or a module, not its result.")
        if self.order not in (1, 2):
            raise DlbenchError(f"order={self.order!r}: gradients are checked to order 1 or 2.")
        try:
            if self.tolerance is not None and fraction(self.tolerance) > 0.2:
                raise ValueError("more than 20% would let a wrong answer pass")
        except ValueError as error:
            raise DlbenchError(f"tolerance=: {error}.") from None
        if not isinstance(self.check, bool):
            raise DlbenchError(f"check={self.check!r}: give True or False.")
        if not isinstance(self.recipe, Recipe | None):
            raise DlbenchError("recipe= takes Recipe(optimizer, clip=).")
        if self.output_dtype not in (None, "fp64", *FLOAT_DTYPES):
            raise unknown("output_dtype", self.output_dtype, ("fp64", *FLOAT_DTYPES))
        for name in ("items", "flops", "bytes"):
            amount = getattr(self, name)
            by_phase = (
                amount if isinstance(amount, Mapping) and name != "items" else {"forward": amount}
            )
            for phase, value in by_phase.items():
                if phase not in PHASES:
                    raise unknown(f"phase in {name}=", phase, PHASES)
                if not (value is None or (isinstance(value, Real) and 0 < float(value) < math.inf)):
                    raise DlbenchError(f"{name}={amount!r}: give a positive number.")

    def overridden(self, other: "Call") -> "Call":
        """With whatever `other` sets, but for its callable."""
        blank = vars(Call(other.fn, ()))
        given = {k: v for k, v in vars(other).items() if k not in ("fn", "args") and v != blank[k]}
        return replace(self, args=other.args or self.args, **given)

    def work(self, phase: str) -> dict[str, float | None]:
        def in_phase(amount: Amount) -> float | None:
            return (amount if isinstance(amount, Mapping) else {"forward": amount}).get(phase)

        return {"items": self.items, "flops": in_phase(self.flops), "bytes": in_phase(self.bytes)}


def flops_of(products: Sequence[int], first_reads_data: bool) -> dict[str, float] | None:
    """By phase, from the FLOPs of each product in the forward pass.

    The backward pass of a product is two more, one for each factor. Data needs no gradient.
    """
    if not products:
        return None
    forward = sum(products)
    backward = 2 * forward - (products[0] if first_reads_data else 0)
    return {"forward": forward, "backward": backward, "train": forward + backward}
