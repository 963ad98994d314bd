"""Fits a model to its data: the input that it takes, its weights for each seed, and its loop."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pytest_dlbench import zoo
from pytest_dlbench.adapter import (
    Adapter,
    Shape,
    SupportsAutograd,
    SupportsZoo,
    is_any_module,
    require,
)
from pytest_dlbench.benchmark.calls.call import Call, callable_name
from pytest_dlbench.benchmark.models import Model
from pytest_dlbench.benchmark.training.learner import StepLearner
from pytest_dlbench.benchmark.training.loop import TrainingLoop
from pytest_dlbench.benchmark.training.plan import TrainingPlan, require_count
from pytest_dlbench.checks import TrainingStep, Values
from pytest_dlbench.datasets import Data, Wanted
from pytest_dlbench.dims import timed_size
from pytest_dlbench.errors import CannotRun, DlbenchError
from pytest_dlbench.inputs import Dim, Input
from pytest_dlbench.optimizers import Recipe

_USUAL_BATCH = 64
# Batch norm has nothing to go by in a batch of one.
_SMALLEST_BATCH = 2


@dataclass(frozen=True)
class _ModelInput:
    """What a model takes.

    Attributes:
        shape: A sample's, as the data has it, with channels first.
        vocabulary: How many tokens there are, for a model that takes tokens.
        channels_last: Whether each batch has to be turned to NHWC.
        call: The model with an `Input` for a batch.
    """

    shape: Shape
    vocabulary: int | None
    batch: int
    channels_last: bool
    call: Call


@dataclass(frozen=True)
class TrainingSetup:
    """A model and how to train it.

    `model` is a `Model`, a network of the zoo, a module, or a function that makes a module.
    """

    model: Any
    plan: TrainingPlan
    batch: int | None = None

    def __post_init__(self) -> None:
        require_count("batch", self.batch)

    def call(self, recipe: Recipe | None = None, reference: Any = None, check: bool = True) -> Call:
        """The call whose `train` phase is this model's step."""
        name = self.model.name if isinstance(self.model, Model) else callable_name(self.model)
        model = Model(name, lambda adapter, _: self._input(adapter).call)
        return Call(model, (), recipe=recipe, reference=reference, check=check)

    def loop(self, step: TrainingStep, progress: Callable[[str], None]) -> TrainingLoop:
        data = self.plan.data
        taken = self._input(step.case.adapter)
        learner = StepLearner(step, partial(self._weights, step), taken.channels_last)
        _, logits_shape = step.logits
        classes = logits_shape[-1]
        if taken.vocabulary and data.kind != "arrays":
            classes = min(classes, taken.vocabulary)
        if (data.classes or 0) > classes:
            raise DlbenchError(
                f"{data} has {data.classes} classes, and the model {classes} outputs. "
                f"Use dl_model.with_classes({data.classes}), or another model."
            )
        progress(f"reading {data}")
        train, test = data.load(Wanted(taken.shape, taken.vocabulary is not None, classes))
        return TrainingLoop(learner, self.plan, train, test, taken.batch, progress)

    def native_model(self, step: TrainingStep, seed: int) -> Any:
        """The model for a seed. One that was given ready-made is the same for all of them."""
        case = step.case
        adapter = case.adapter
        # A new model may have parts of the one that has just been trained.
        step.rewind()
        model = self._new_call(adapter, seed).fn
        if isinstance(model, zoo.Network):
            taken = self._input(adapter)
            return require(adapter, SupportsZoo).build(model, [(taken.batch, *taken.shape)]).fn
        if adapter.is_lazy(model):
            [slot] = case.arguments.slots
            model(adapter.tensor(case.values(case.timed)[slot.name], slot.dtype or "fp32", "cpu"))
        return model

    def _new_call(self, adapter: Adapter, seed: int) -> Call:
        def is_model(value: object) -> bool:
            return isinstance(value, zoo.Network) or is_any_module(adapter, value)

        if isinstance(self.model, Model):
            call = self.model.call(adapter)
        elif is_model(self.model):
            call = Call(self.model, ())
        else:
            adapter.seed(seed)
            call = Call(self.model() if callable(self.model) else None, ())
            if not is_model(call.fn):
                raise DlbenchError(
                    f"fit takes dl_model, a network of the zoo, a {adapter.name} module, or a "
                    "function of no arguments that makes one."
                )
        if isinstance(call.fn, zoo.Network):
            return replace(call, fn=call.fn.seeded(seed))
        return call

    def _input(self, adapter: Adapter) -> _ModelInput:
        data = self.plan.data
        call = self._new_call(adapter, 0)
        is_zoo = isinstance(call.fn, zoo.Network)
        batch, stated, vocabulary = self._stated_input(adapter, call)
        shape = stated or data.shape
        if shape is None:
            raise DlbenchError("This model does not state its input. Give one sample's as shape=.")
        # The user's own arrays are as the user's own model takes them.
        is_image = len(shape) == 3 and (is_zoo or data.kind == "images")
        channels_last = adapter.channels_last and is_image
        # The zoo is described with channels first, and a user's model in its framework's layout.
        states_channels_last = channels_last and not is_zoo
        if states_channels_last and stated:
            shape = (shape[2], *shape[:2])
        _require_suited(data, shape, tokens=vocabulary is not None)
        sample = (*shape[1:], shape[0]) if states_channels_last else shape
        batch = self.batch or batch
        batch_dim = Dim("batch", batch, min=min(batch, _SMALLEST_BATCH))
        samples = Input(batch_dim, *sample, integers=vocabulary, grad=False)
        return _ModelInput(shape, vocabulary, batch, channels_last, replace(call, args=[samples]))

    def _stated_input(self, adapter: Adapter, call: Call) -> tuple[int, Shape | None, int | None]:
        """The batch, a sample's shape and the vocabulary, as far as the model states them."""
        if call.args:
            spec, *others = call.args
            if others or not isinstance(spec, Input):
                raise CannotRun("fit needs a model that takes one Input")
            batch, *sample = map(timed_size, spec.dims)
            vocabulary = None if spec.integers is None else timed_size(spec.integers)
            return batch, tuple(sample), vocabulary
        if isinstance(call.fn, zoo.Network):
            return _USUAL_BATCH, None, call.fn.vocabulary
        return _USUAL_BATCH, adapter.sample_shape(call.fn), self.plan.data.vocabulary

    def _weights(self, step: TrainingStep, seed: int) -> Values:
        case = step.case
        first = case.values(case.timed)
        if seed == 0 or (model := self.native_model(step, seed)) is self.model:
            return first
        variables = require(case.adapter, SupportsAutograd).modules({"": model}).variables
        arrays = [case.adapter.to_numpy(variable.tensor) for variable in variables.values()]
        if [array.shape for array in arrays] != [array.shape for array in case.initial.values()]:
            raise DlbenchError("The function gave a model of another shape when called again.")
        return first | dict(zip(case.initial, arrays, strict=True))


def _require_suited(data: Data, shape: Shape, tokens: bool) -> None:
    if data.suits(shape, tokens):
        return
    takes = "tokens" if tokens else "samples"
    has = "text" if data.kind == "tokens" else f"samples of {_written(data.shape or ())}"
    raise DlbenchError(
        f"The model takes {takes} of {_written(shape)}, and {data} has {has}. "
        "Choose another model or other data."
    )


def _written(shape: Shape) -> str:
    return "×".join(map(str, shape))
