"""An entry of the catalogue, and how it is put through the check."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from pytest_dlbench import CheckFailed, Dim, Input, frameworks
from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.benchmark.run import run
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subjects.call import CallSubject
from pytest_dlbench.checks.arguments import tree
from pytest_dlbench.settings import PASSES, Cell, TimingSettings


@dataclass(frozen=True)
class Op:
    fn: Any
    reference: Any
    args: tuple[Any, ...]
    options: dict[str, Any] = field(default_factory=dict)


def op(fn: Any, reference: Any, *args: Any, **options: Any) -> Op:
    return Op(fn, reference, args, options)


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

        def fixed(_: str, value: Any) -> Any:
            if not isinstance(value, Input):
                return value
            size = {dim: dim.size for dim in (*value.dims, value.integers) if isinstance(dim, Dim)}
            keywords = {name: size.get(one, one) for name, one in vars(value).items()}
            return Input(*(size.get(dim, dim) for dim in keywords.pop("dims")), **keywords)

        def make() -> Op:
            made = self.make()
            args, options = tree.replace([made.args, made.options], fixed)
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
