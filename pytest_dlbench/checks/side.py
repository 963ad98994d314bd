"""Runs one implementation, the kernel or its reference, on an example's values."""

import random
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from pytest_dlbench.adapter import FLOATS, Adapter, Array, Modules, Tensor, TensorInfo, Variable
from pytest_dlbench.checks import layouts, tree, values
from pytest_dlbench.checks.arguments import UPSTREAM, Arguments
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.precision import rounded

Values = Mapping[str, Array]


@dataclass(frozen=True)
class Request:
    """What to compute.

    Attributes:
        sources: The tensors to differentiate with respect to. With none, there is no backward pass.
        record: Whether the forward pass records gradients.
        order: At 2, the first-order gradients take the place of the outputs.
        outputs: The kernel's names for its outputs. Another side's are matched to them.
        constant: Outputs that the kernel does not differentiate. They get no upstream gradient.
        ones: Use an upstream gradient of ones instead of a random one.
        seeded: Seed the framework before the call.
        meanwhile: Values for a second call, made before the first one's results are read.
    """

    example: Example
    dtype: str
    training: bool
    record: bool
    sources: tuple[str, ...] = ()
    order: int = 1
    outputs: tuple[str, ...] = ()
    constant: frozenset[str] = frozenset()
    ones: bool = False
    seeded: bool = True
    meanwhile: Values | None = None
    drawn: dict[tuple[Any, ...], Array] = field(default_factory=dict, compare=False, repr=False)

    def upstream(self, name: str, shape: tuple[int, ...]) -> Array:
        """The same for every side, whichever asks first."""
        if self.ones:
            return np.ones(shape, np.float32)
        if (name, shape) not in self.drawn:
            array = values.upstream(self.example, name, shape, self.dtype)
            self.drawn[name, shape] = layouts.conform(self.upstream_layout, array)
        return self.drawn[name, shape]

    @property
    def upstream_layout(self) -> str:
        return self.example.layouts.get(UPSTREAM, "contiguous")

    def gradient_name(self, source: str) -> str:
        return f"{'second-order ' * (self.order - 1)}gradient of {source}"

    def named(self, found: Mapping[str, Any]) -> dict[str, Any]:
        if set(found) == set(self.outputs) or len(found) != len(self.outputs):
            return dict(found)
        return dict(zip(self.outputs, found.values(), strict=True))


@dataclass
class Outcome:
    """Attributes:
    gradients: By source. One that the backward pass did not reach is zero, and in `missing`.
    changed: Arguments and variables that the call left with other values, and those values.
    """

    outputs: dict[str, Array] = field(default_factory=dict)
    gradients: dict[str, Array] = field(default_factory=dict)
    missing: set[str] = field(default_factory=set)
    changed: dict[str, Array] = field(default_factory=dict)
    infos: dict[str, TensorInfo] = field(default_factory=dict)
    tracked: set[str] = field(default_factory=set)
    strangers: list[Any] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)


class Evaluator(Protocol):
    @property
    def dtype(self) -> str: ...

    def run(self, values: Values, request: Request) -> Outcome: ...


@dataclass
class Staged:
    """An example's tensors, on the device."""

    values: Values
    tensors: dict[str, Tensor]
    upstream: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Side:
    """A callable at one dtype.

    Attributes:
        variables: Under the names that values go by. `defaults` serves those that have no value.
        under_test: The kernel as it is timed. It alone sees unusual layouts.
    """

    adapter: Adapter
    device: str
    arguments: Arguments
    fn: Callable[..., Any]
    modules: Sequence[Modules]
    variables: Sequence[tuple[str, Variable]]
    defaults: Values
    dtype: str
    under_test: bool = False
    takes_mode: bool = False

    def run(self, values: Values, request: Request) -> Outcome:
        with self.context(request.example):
            return self.execute(self.stage(values, request.example), request)

    def context(self, example: Example) -> AbstractContextManager[None]:
        """Only the timed call may compile."""
        timed = self.under_test and example.sizes == self.arguments.timed_sizes
        return (
            nullcontext() if timed and not example.layouts else self.adapter.exploring(self.dtype)
        )

    def stage(self, values: Values, example: Example) -> Staged:
        tensors = {}
        for slot in self.arguments.slots:
            array, strides = values[slot.name], None
            if self.under_test and self.adapter.has_strides:
                moved = example.layouts.get(slot.name)
                kept = None if moved else slot.strides
                strides = kept or layouts.strides(moved or slot.layout, array.shape)
            widened = slot.floating and self.dtype == "fp64"
            dtype = self.dtype if widened else slot.dtype or self.dtype
            tensors[slot.name] = self.adapter.tensor(array, dtype, self.device, strides)
        return Staged(values, tensors)

    def refill(self, staged: Staged, values: Values) -> None:
        staged.values = values
        for name, tensor in staged.tensors.items():
            staged.tensors[name] = self.adapter.refill(tensor, values[name])

    def load(self, values: Values, request: Request) -> Callable[..., Any]:
        """Set the variables, the mode and every seed. Returns what to call."""
        for name, variable in self.variables:
            array = values[name] if name in values else self.defaults[name]
            variable.load(
                array, self.dtype if array.dtype.kind == "f" else array.dtype.name, self.device
            )
        seed = request.example.seed % 2**32
        for modules in self.modules:
            modules.prepare(self.dtype, request.training, seed)
        if request.seeded:
            self.adapter.seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        if self.takes_mode:
            return lambda *args, **kwargs: self.fn(*args, **kwargs, training=request.training)
        return self.adapter.in_mode(self.fn, request.training)

    def sources(self, tensors: Mapping[str, Tensor], request: Request) -> list[tuple[str, Tensor]]:
        """A name comes twice if a reference has its own variable and also reaches the kernel's."""
        every = [*tensors.items(), *((name, variable.tensor) for name, variable in self.variables)]
        return [(name, tensor) for name, tensor in every if name in request.sources]

    def forward(self, fn: Callable[..., Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """Call `fn` on its own copies of what it may overwrite, and name what it returns."""
        inplace = self.arguments.inplace
        own = {name: self.adapter.copy(t) if name in inplace else t for name, t in tensors.items()}
        args, kwargs = self.arguments.fill(own)
        found = {
            f"output{path}": self.adapter.as_real(leaf) if self.adapter.is_tensor(leaf) else leaf
            for path, leaf in tree.leaves(fn(*args, **kwargs))
            if self.adapter.is_tensor(leaf) or is_numeric(leaf)
        }
        return found or {f"{name} afterwards": own[name] for name in own if name in inplace}

    def execute(self, staged: Staged, request: Request) -> Outcome:
        adapter, outcome = self.adapter, Outcome()
        fn = self.load(staged.values, request)
        sources = self.sources(staged.tensors, request)
        natives = [tensor for _, tensor in sources]
        with adapter.recording(natives) if request.record else adapter.no_gradients() as tape:
            found: dict[str, Any] = {}

            def forward() -> None:
                if request.order == 1:
                    found.update(request.named(self.forward(fn, staged.tensors)))
                else:
                    found.update(self._first_order(fn, staged, sources, request))

            self._timed(outcome, "forward", request, forward)
            if request.meanwhile is not None:
                other = self.stage(request.meanwhile, request.example).tensors
                with adapter.recording([tensor for _, tensor in self.sources(other, request)]):
                    self.forward(fn, other)
            tensors = {name: leaf for name, leaf in found.items() if adapter.is_tensor(leaf)}
            if request.record:
                outcome.tracked = {name for name, leaf in tensors.items() if tape.tracks(leaf)}
                if request.example.timed_values:
                    outcome.strangers = self._strangers(tape.leaves([*tensors.values()]), staged)
        outcome.infos = {name: adapter.describe(tensor) for name, tensor in tensors.items()}
        outcome.outputs = {
            name: adapter.to_numpy(leaf) if name in tensors else as_array(leaf)
            for name, leaf in found.items()
        }
        if request.sources:
            self._backward(tape, tensors, sources, staged, request, outcome)
        self._note_changes(staged, request, outcome)
        return outcome

    def _timed(
        self, outcome: Outcome, phase: str, request: Request, run: Callable[[], None]
    ) -> None:
        if not (self.under_test and request.example.timed_values):
            run()
            return
        # Compiling keeps the host busy, so the first call goes by the wall clock on any device.
        timer, start = self.adapter.timer(self.device), time.perf_counter()
        timer(run)
        outcome.seconds[phase] = time.perf_counter() - start

    def _strangers(self, leaves: Sequence[Any], staged: Staged) -> list[Any]:
        known = {id(t) for t in (*staged.tensors.values(), *(v.tensor for _, v in self.variables))}
        return [leaf for leaf in leaves if id(leaf) not in known]

    def upstream(self, staged: Staged, request: Request, name: str, info: TensorInfo) -> Tensor:
        array, held = request.upstream(name, info.shape), staged.upstream.get(name)
        if held is not None and self.adapter.describe(held).shape == info.shape:
            staged.upstream[name] = self.adapter.refill(held, array)
        else:
            strides = (
                layouts.strides(request.upstream_layout, info.shape) if self.under_test else None
            )
            staged.upstream[name] = self.adapter.tensor(array, info.dtype, info.device, strides)
        return staged.upstream[name]

    def _backward(
        self,
        tape: Any,
        tensors: Mapping[str, Tensor],
        sources: Sequence[tuple[str, Tensor]],
        staged: Staged,
        request: Request,
        outcome: Outcome,
    ) -> None:
        names = [n for n in tensors if n in outcome.tracked and n not in request.constant]
        names = [name for name in names if outcome.infos[name].dtype in FLOATS]
        upstream = [self.upstream(staged, request, name, outcome.infos[name]) for name in names]
        found: list[Tensor | None] = []

        def backward() -> None:
            outputs = [tensors[name] for name in names]
            found.extend(tape.gradients(outputs, [tensor for _, tensor in sources], upstream))

        if names and sources:
            self._timed(outcome, "backward", request, backward)
        for (name, _), gradient in zip(sources, found, strict=False):
            if gradient is not None:
                array = self.adapter.to_numpy(gradient)
                earlier = outcome.gradients.get(name)
                outcome.gradients[name] = array if earlier is None else earlier + array
        outcome.missing = set(request.sources) - set(outcome.gradients)
        outcome.gradients = {
            name: np.zeros(staged.values[name].shape, np.float32)
            if name in outcome.missing
            else outcome.gradients[name]
            for name in request.sources
        }
        if self.under_test:
            for name, tensor in zip(names, upstream, strict=True):
                now = self.adapter.to_numpy(tensor)
                sent = rounded(request.upstream(name, now.shape), outcome.infos[name].dtype)
                if not np.array_equal(now, sent):
                    outcome.changed[UPSTREAM] = now

    def _first_order(
        self,
        fn: Callable[..., Any],
        staged: Staged,
        sources: Sequence[tuple[str, Tensor]],
        request: Request,
    ) -> dict[str, Tensor]:
        adapter, natives = self.adapter, [tensor for _, tensor in sources]
        with adapter.recording(natives, nested=True) as tape:
            found = request.named(self.forward(fn, staged.tensors))
            outputs = {
                name: leaf
                for name, leaf in found.items()
                if adapter.is_tensor(leaf) and tape.tracks(leaf) and name not in request.constant
            }
        # An upstream gradient that depends on the output, as a loss's does, so that the
        # backward pass is differentiated with respect to that argument too.
        upstream = []
        for name, output in outputs.items():
            info = adapter.describe(output)
            weights = adapter.tensor(request.upstream(name, info.shape), info.dtype, info.device)
            upstream.append(weights * (1 + output / 4))
        gradients = tape.gradients([*outputs.values()], natives, upstream)
        return {
            f"gradient of {name}": adapter.as_real(gradient)
            for (name, _), gradient in zip(sources, gradients, strict=True)
            if gradient is not None
        }

    def _note_changes(self, staged: Staged, request: Request, outcome: Outcome) -> None:
        held = [*staged.tensors.items(), *((name, v.tensor) for name, v in self.variables)]
        for name, tensor in held:
            if name in staged.values and (self.under_test or name not in request.sources):
                now, before = self.adapter.to_numpy(tensor), staged.values[name]
                if before.dtype.itemsize > now.dtype.itemsize:
                    continue  # Nudged values, which this dtype rounded on the way in.
                if not (np.array_equal(now, before) or np.array_equal(now, before, equal_nan=True)):
                    outcome.changed[name] = now


def is_numeric(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind in "fiubc"
    return isinstance(leaf, float | int)


def as_array(leaf: Any) -> Array:
    """A copy. Complex numbers become pairs, as a framework's do."""
    array = np.array(leaf)
    return np.stack([array.real, array.imag], axis=-1) if array.dtype.kind == "c" else array
