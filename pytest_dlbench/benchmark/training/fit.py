"""A training run as a benchmark. Its step is checked and timed as any other, and then it trains."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pytest_dlbench import zoo
from pytest_dlbench.adapter import Adapter, Shape, SupportsAutograd, SupportsZoo, require
from pytest_dlbench.benchmark.call import Call
from pytest_dlbench.benchmark.models import Model
from pytest_dlbench.benchmark.training.learner import Learner
from pytest_dlbench.benchmark.training.loop import Loop
from pytest_dlbench.benchmark.training.plan import Plan, require_count
from pytest_dlbench.checks.request import Values
from pytest_dlbench.checks.step import Step
from pytest_dlbench.datasets import Data, Wanted
from pytest_dlbench.errors import CannotRun, DlbenchError
from pytest_dlbench.inputs import Dim, Input

_BATCH = 64


@dataclass(frozen=True)
class _Intake:
    """What a model takes. `shape` is a sample's as the data has it, with channels first."""

    call: Call
    shape: Shape
    vocabulary: int | None
    batch: int
    channels_last: bool


@dataclass(frozen=True)
class Fit:
    """`model` is a `Model`, a network of the zoo, a module, or a function that makes a module."""

    model: Any
    plan: Plan
    batch: int | None = None

    def __post_init__(self) -> None:
        require_count("batch", self.batch)

    def call(self, **options: Any) -> Call:
        """`options` are those of a `Call`."""
        named = getattr(self.model, "name", None) if isinstance(self.model, Model) else None
        name = named or getattr(self.model, "__name__", type(self.model).__name__)
        model = Model(name, lambda adapter, _: self._intake(adapter).call)
        return Call(model, (), train=lambda *given: self.loop(*given).run(), **options)

    def _made(self, adapter: Adapter, seed: int) -> Call:
        model = self.model
        if isinstance(model, Model):
            call = model.call(adapter)
        elif isinstance(model, zoo.Network) or adapter.is_module(model):
            call = Call(model, ())
        else:
            adapter.seed(seed)
            call = Call(model() if callable(model) else None, ())
            if not (isinstance(call.fn, zoo.Network) or adapter.is_module(call.fn)):
                raise DlbenchError(
                    f"fit takes dl_model, a network of the zoo, a {adapter.name} module, or a "
                    "function of no arguments that makes one."
                )
        return replace(call, fn=call.fn.seeded(seed)) if isinstance(call.fn, zoo.Network) else call

    def _intake(self, adapter: Adapter) -> _Intake:
        call, data = self._made(adapter, 0), self.plan.data
        is_zoo = isinstance(call.fn, zoo.Network)
        stated, batch = None if is_zoo else adapter.sample_shape(call.fn), _BATCH
        usual = data.vocabulary
        vocabulary = call.fn.vocabulary if is_zoo else usual
        if call.args:
            [spec, *others] = call.args
            if others or not isinstance(spec, Input):
                raise CannotRun("fit needs a model that takes one Input")
            batch, *rest = (d.size if isinstance(d, Dim) else d for d in spec.dims)
            stated, count = tuple(rest), spec.integers
            vocabulary = count.size if isinstance(count, Dim) else count
        shape = stated or data.shape
        if shape is None:
            raise DlbenchError("This model does not state its input. Give one sample's as shape=.")
        # The user's own arrays are as the user's own model takes them.
        moved = adapter.channels_last and len(shape) == 3 and (is_zoo or data.kind == "images")
        shape = (shape[2], *shape[:2]) if moved and stated and not is_zoo else shape
        _require_suited(data, shape, vocabulary is not None)
        given = (*shape[1:], shape[0]) if moved and not is_zoo else shape
        batch = self.batch or batch
        # Batch norm has nothing to go by in a batch of one.
        samples = Input(
            Dim("batch", batch, min=min(batch, 2)), *given, integers=vocabulary, grad=False
        )
        return _Intake(replace(call, args=[samples]), shape, vocabulary, batch, moved)

    def loop(self, step: Step, progress: Callable[[str], None]) -> Loop:
        case, data = step.case, self.plan.data
        intake = self._intake(case.adapter)
        learner = Learner(step, partial(self._weights, step), intake.channels_last)
        outputs = step.logits[1][-1]
        outputs = min(outputs, intake.vocabulary or outputs) if data.kind != "arrays" else outputs
        if (data.classes or 0) > outputs:
            raise DlbenchError(
                f"{data} has {data.classes} classes, and the model {outputs} outputs. "
                f"Use dl_model.with_classes({data.classes}), or another model."
            )
        progress(f"reading {data}")
        train, test = data.load(Wanted(intake.shape, intake.vocabulary is not None, outputs))
        return Loop(learner, self.plan, train, test, intake.batch, progress)

    def native(self, step: Step, seed: int) -> Any:
        """The model for a seed. One that was given ready-made is the same for all of them."""
        case, adapter = step.case, step.case.adapter
        # A new model may have parts of the one that has just been trained.
        step.rewind()
        fn = self._made(adapter, seed).fn
        if isinstance(fn, zoo.Network):
            intake = self._intake(adapter)
            return require(adapter, SupportsZoo).build(fn, [(intake.batch, *intake.shape)]).fn
        if adapter.is_lazy(fn):
            [slot] = case.arguments.slots
            fn(adapter.tensor(case.values(case.timed)[slot.name], slot.dtype or "fp32", "cpu"))
        return fn

    def _weights(self, step: Step, seed: int) -> Values:
        case, adapter = step.case, step.case.adapter
        first = case.values(case.timed)
        if seed == 0 or (fn := self.native(step, seed)) is self.model:
            return first
        variables = require(adapter, SupportsAutograd).modules({"": fn}).variables.values()
        arrays = [adapter.to_numpy(variable.tensor) for variable in variables]
        if [array.shape for array in arrays] != [array.shape for array in case.initial.values()]:
            raise DlbenchError("The function gave a model of another shape when called again.")
        return first | dict(zip(case.initial, arrays, strict=True))


def _require_suited(data: Data, shape: Shape, tokens: bool) -> None:
    if not data.suits(shape, tokens):
        takes = "tokens" if tokens else "samples"
        has = (
            "text"
            if data.kind == "tokens"
            else f"samples of {'×'.join(map(str, data.shape or ()))}"
        )
        raise DlbenchError(
            f"The model takes {takes} of {'×'.join(map(str, shape))}, and {data} has {has}. "
            "Choose another model or other data."
        )
