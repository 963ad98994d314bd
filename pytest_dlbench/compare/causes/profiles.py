"""What one side's worker found out about one call. It goes to the parent, and is not saved."""

from dataclasses import dataclass, field

from pytest_dlbench.profiling import Operand, OperatorRole


@dataclass(frozen=True)
class CodePlace:
    """A line of Python, with its `text`. A profiler that gives "file:line" leaves the rest out."""

    file: str
    line: int
    function: str = ""
    text: str = ""
    in_loop: bool = False

    @property
    def key(self) -> tuple[str, str, str]:
        """What the other side knows it by, where an edit may have moved it."""
        return self.file, self.function, self.text


@dataclass(frozen=True)
class OperatorUse:
    """A call's runs of one operator, on like tensors and from one place.

    `seconds` has their sum in each round. The other fields are as in `OperatorRun`.
    """

    name: str
    role: OperatorRole
    runs: float
    seconds: list[float]
    operands: tuple[Operand, ...] = ()
    inner: tuple[str, ...] = ()
    layer: str | None = None
    place: CodePlace | None = None

    @property
    def converts(self) -> bool:
        return self.role == "copy" and len({operand.dtype for operand in self.operands}) > 1


@dataclass(frozen=True)
class LineTime:
    """A line's time in a call, less that of its operators. Tracing has inflated it."""

    place: CodePlace
    seconds: float
    hits: int
    layer: str | None = None


@dataclass(frozen=True)
class SideProfile:
    """One call, as it ran in each of several rounds. The profiler's own cost has been taken off.

    Attributes:
        seconds: In each round, its time with no profiler.
        outside: In each round, the time in which no operator ran.
        operators: None if no framework's profiler watched it.
        copied, allocated: Bytes.
        graphs, compilations, graph_breaks, recompilations, shows_waits: As in `Profile`.
    """

    seconds: list[float]
    outside: list[float]
    operators: list[OperatorUse] | None = None
    lines: list[LineTime] = field(default_factory=list)
    threads: int | None = None
    copied: float | None = None
    allocated: float | None = None
    graphs: float | None = None
    compilations: float | None = None
    graph_breaks: list[str] | None = None
    recompilations: list[str] | None = None
    trace: str | None = None
    shows_waits: bool = True

    def runs(self, role: OperatorRole | None = None) -> float:
        """How many operators a call runs, of one role or of all."""
        return sum(use.runs for use in self.operators or () if role in (None, use.role))
