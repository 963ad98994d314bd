"""An entry of the catalogue, and how it is put through the check."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from pytest_dlbench import CheckFailed, Choice, Derived, Dim, Input, Offsets, frameworks
from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.benchmark.run import run
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subjects.call import CallSubject
from pytest_dlbench.checks.arguments import tree
from pytest_dlbench.dims import DimExpression
from pytest_dlbench.settings import PASSES, Cell, TimingSettings


@dataclass(frozen=True)
class Op:
    fn: Any
    reference: Any
    args: tuple[Any, ...]
    options: dict[str, Any] = field(default_factory=dict)


def op(fn: Any, reference: Any, *args: Any, **options: Any) -> Op:
    return Op(fn, reference, args, options)


def _with_plain_ints(declared: Any, done: dict[int, Any]) -> Any:
    """A declaration that is used twice stays one object, since that ties its values together."""

    def remade(value: Any) -> Any:
        match value:
            case Dim() | DimExpression():
                return value.size
            case Offsets():
                return Offsets(remade(value.segments), remade(value.total), value.min_length)
            case Input():
                keywords = {name: remade(one) for name, one in vars(value).items()}
                return Input(*map(remade, keywords.pop("dims")), **keywords)
            case Choice():
                return Choice(*_with_plain_ints(value.values, done))
            case Derived():
                return Derived(value.fn, *_with_plain_ints(value.sources, done), grad=value.grad)
        return value

    return tree.replace(declared, lambda _, value: done.setdefault(id(value), remade(value)))


@dataclass(frozen=True)
class Entry:
    """`make` is called afresh for each attempt, since some operators keep state."""

    name: str
    kind: str
    make: Callable[[], Op]
    precision: str
    framework: str
    timed: bool

    def with_plain_ints(self) -> "Entry":
        """With each `Dim` replaced by its timed size."""

        def make() -> Op:
            made = self.make()
            args, options = _with_plain_ints([made.args, made.options], {})
            return replace(made, args=args, options=options)

        return replace(self, make=make)

    def failure(self, seed: int, with_reference: bool = True) -> str | None:
        """The check's message, or None if it passes."""
        made = self.make()
        reference = made.reference if with_reference else None
        call = Call(made.fn, made.args, reference, **made.options)
        cell = Cell(self.framework, "cpu", self.precision, "forward")
        timing = TimingSettings(max_time=0.2, target=1e-9)
        adapter = frameworks.load(self.framework)
        try:
            run(
                CallSubject(call),
                BenchmarkSettings(adapter, cell, PASSES, seed, timing, self.timed),
            )
        except CheckFailed as failed:
            return str(failed)
        return None


class Catalogue(list[Entry]):
    def __init__(self, framework: str) -> None:
        self._framework = framework

    def __call__(
        self, kind: str, *precisions: str, timed: bool = False
    ) -> Callable[[Callable[[], Op]], Callable[[], Op]]:
        def register(make: Callable[[], Op]) -> Callable[[], Op]:
            for precision in precisions or ("fp32",):
                name = f"{self._framework}-{make.__name__}-{precision}"
                self.append(Entry(name, kind, make, precision, self._framework, timed))
            return make

        return register


def with_twin(
    faults: Catalogue, twins: Catalogue, kind: str, *precisions: str
) -> Callable[[Callable[[bool], Op]], Callable[[bool], Op]]:
    """Registers `make(wrong=True)` as a fault, and `make(wrong=False)` as correct."""

    def register(make: Callable[[bool], Op]) -> Callable[[bool], Op]:
        for catalogue, wrong, suffix in ((faults, True, ""), (twins, False, "_twin")):
            variant = partial(make, wrong)
            variant.__name__ = make.__name__ + suffix
            catalogue(kind, *precisions)(variant)
        return make

    return register
