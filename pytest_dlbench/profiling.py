"""What a framework provides so that a slower test can explain itself.

An adapter only says what ran. The core adds up the calls, finds Python's share and its lines, and
compares the two sides. What a framework's profiler does not show is None.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from pytest_dlbench.adapter import Adapter

# "copy" only moves or converts data, and "wait" holds the host until the device is done.
# "compiled" is code that a compiler made, such as a fused kernel or a whole graph.
OperatorRole = Literal["compute", "copy", "wait", "compiled"]
# Entering it sets some calls up, which is not to be profiled. It gives a function that makes them,
# and that returns once the device is done.
Batch = AbstractContextManager[Callable[[], object]]


@dataclass(frozen=True)
class Operand:
    """A tensor that an operator was given. `strides` counts elements, and is None if contiguous."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None


@dataclass(frozen=True)
class OperatorRun:
    """One run of one operator. No run's time is also part of another's.

    Attributes:
        name: The same on both sides for the same work, so with no serial number in it.
        seconds: On the device that is timed.
        operands: Its tensors. Where a profiler shows only its results, those will do.
        inner: The names of what it ran in turn, such as the operators that were fused into it.
        copied: The bytes that it copied or converted, also on the way to its real work.
        allocated: The bytes that it allocated, whether or not it freed them again.
        layer: The model's layer that ran it, if the profiler knows.
        source: The user's "file:line" that ran it, if the profiler knows.
        started: When the host started it, by `time.time_ns`. With this the core finds the line of
            Python that ran it, and the layer.
        forward_started: In a backward pass, `started` of the run that it differentiates.
    """

    name: str
    seconds: float
    role: OperatorRole = "compute"
    operands: tuple[Operand, ...] | None = None
    inner: tuple[str, ...] = ()
    copied: int | None = None
    allocated: int | None = None
    layer: str | None = None
    source: str | None = None
    started: int | None = None
    forward_started: int | None = None


@dataclass(frozen=True)
class Profile:
    """What one batch of calls ran, in order.

    Attributes:
        graphs: How many times the batch entered a compiled graph.
        compilations: How many times the batch itself traced or compiled something.
        graph_breaks: Since the profiler was opened, the cause of each break in a graph, in words.
        recompilations: Since then too, why each function was compiled once more, in words.
        trace: Where the framework's own trace was saved, if that was asked for.
        shows_waits: Whether a wait for the device would be among the operators.
    """

    operators: Sequence[OperatorRun]
    graphs: int | None = None
    compilations: int | None = None
    graph_breaks: Sequence[str] | None = None
    recompilations: Sequence[str] | None = None
    trace: Path | None = None
    shows_waits: bool = True


class Profiler(Protocol):
    def profile(self, batch: Batch, trace: Path | None) -> Profile:
        """Enter `batch`, and profile the function that it gives. This is called several times.

        With `trace`, also save the framework's own trace at about that path.
        """


class SupportsProfiling(Adapter, Protocol):
    """Says which operators a call runs."""

    def profiler(self, device: str) -> AbstractContextManager[Profiler]:
        """It is opened before the code's first call, so that it can count compilations."""


class SupportsLayerNames(Adapter, Protocol):
    """Names the layers of a model that runs as Python, for runs with `started` and no `layer`."""

    def layer_names(self, value: Any) -> Mapping[int, str] | None:
        """By `id`, a name for a model and for each layer in it. None if `value` is no model."""
