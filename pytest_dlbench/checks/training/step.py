"""A model's training step, bound to the timed batch, and the loss that it lowers."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np
from scipy import special

from pytest_dlbench.adapter import (
    FLOATS,
    Array,
    Shape,
    Stepper,
    SupportsTraining,
    Tensor,
    constraint_of,
    is_fixed,
    require,
)
from pytest_dlbench.checks import values
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.first_call import FirstCalls
from pytest_dlbench.checks.implementation import Implementation
from pytest_dlbench.checks.model.passes import Passes
from pytest_dlbench.checks.request import Values
from pytest_dlbench.checks.tensor_names import ADDED_LOSS, is_write
from pytest_dlbench.errors import CannotRun, DlbenchError
from pytest_dlbench.optimizers import Recipe


class TrainingStep:
    """One step of an optimizer on the model's loss. Creating it makes the first step.

    The loss is summed over the outputs. A scalar is its own loss, a tensor with several columns is
    taken for logits, against drawn labels, and any other gives its mean square. A Keras
    model's regularizers and added losses are part of it, and its constraints follow the update.

    Attributes:
        run: Makes a step on the timed batch, and returns its loss.
        trainer: Makes a step on any batch.
        first_call: The seconds that the first step took.
    """

    def __init__(self, case: Case, first: FirstCalls, recipe: Recipe) -> None:
        if not (case.trainable and first.has_backward):
            raise CannotRun("it has no parameters with a gradient, so there is nothing to train")
        if any(variable.trainable and is_fixed(variable) for _, variable in case.kernel.variables):
            raise CannotRun("its weights round their own updates, so a step cannot be checked")
        self.case = case
        self.recipe = recipe
        self.precision = first.precision
        self.adapter = require(case.adapter, SupportsTraining)
        self.first_values = case.values(case.timed)
        backward = first.request(case.timed, "backward")
        self.request = replace(
            backward,
            sources=tuple(case.trainable),
            constant=backward.constant | _outside_the_loss(first, backward.constant),
            state_only=True,
            added_loss=True,
            sketches={},
        )
        self.labels = _drawn_labels(first, self.request.constant)
        self._shapes = {name: info.shape for name, info in first.infos.items()}
        self.constraints: dict[str, Callable[[Tensor], Tensor]] = {
            name: constraint
            for name, variable in case.kernel.variables
            if name in case.trainable and (constraint := constraint_of(variable))
        }
        self.tensors = case.kernel.stage(self.first_values, case.timed).tensors
        self.warmed_arguments: dict[str, Any] = {}
        # What an object keeps with a gradient depends on the weights, which every step changes.
        if not any(is_write(name) for name in first.infos.keys() - backward.constant):
            case.kernel.load(self.first_values, self.request)
            self.warmed_arguments = case.kernel.warmed_arguments(self.tensors, self.request)
        self._overwritten = first.overwritten_in_use(self.warmed_arguments)
        self.trainer, self.run = self.bind(case.kernel, recipe)
        _, self.first_call = case.kernel.first_call(self.run)

    @property
    def logits(self) -> tuple[str, Shape]:
        """The name and shape of the one output that training on data needs."""
        if len(self.labels) != 1 or next(iter(self.labels.values())) is None:
            raise DlbenchError(
                "The model has to return one tensor of logits, with the classes last."
            )
        [name] = self.labels
        return name, self._shapes[name]

    def rewind(self) -> None:
        """Put the first weights back. Many steps on one batch would end in zeros or infinities."""
        self.case.kernel.load(self.first_values, replace(self.request, seeded=False))

    def labels_on_device(self) -> dict[str, Tensor | None]:
        device = self.case.cell.device
        return {
            name: None if drawn is None else self.adapter.tensor(drawn, "int64", device)
            for name, drawn in self.labels.items()
        }

    def bind(self, model: Implementation, recipe: Recipe) -> tuple[Stepper, Callable[[], Tensor]]:
        """A new optimizer's trainer, and its step on the timed batch."""
        arguments = self.case.arguments
        fn = model.load(self.first_values, self.request)
        labels = self.labels_on_device()
        if model.under_test:
            tensors = self.tensors
            warmed = self.warmed_arguments
        else:
            tensors = model.stage(self.first_values, self.case.timed).tensors
            warmed = {}
        trainer = self._new_trainer(model, fn, recipe)
        overwritten = self._overwritten & tensors.keys()
        if not overwritten and arguments.changed <= warmed.keys():
            args, kwargs = arguments.fill(tensors, warmed)
            return trainer, partial(trainer.step, labels, *args, **kwargs)

        def step_on_copies() -> Tensor:
            copies = {name: self.adapter.copy(tensors[name]) for name in overwritten}
            args, kwargs = arguments.fill(tensors | copies, warmed)
            return trainer.step(labels, *args, **kwargs)

        return trainer, step_on_copies

    def _new_trainer(
        self, model: Implementation, fn: Callable[..., Any], recipe: Recipe
    ) -> Stepper:
        adapter = self.adapter

        def loss(result: Any, labels: Mapping[str, Tensor | None]) -> Tensor:
            found = model.named(result)
            terms = [
                adapter.loss(found[name], drawn) if len(found[name].shape) else found[name]
                for name, drawn in labels.items()
            ]
            return model.with_added_loss(reduce(add, terms))

        trained = [(name, v) for name, v in model.variables if name in self.case.trainable]
        weights = [variable.tensor for _, variable in trained]
        state = [v.tensor for name, v in model.variables if name not in self.case.trainable]
        options: dict[str, Any] = {}
        if self.constraints:
            options["constraints"] = [self.constraints.get(name) for name, _ in trained]
        mode = self.case.cell.mode or "eager"
        return adapter.trainer(fn, loss, weights, state, recipe, mode, **options)

    def checked_gradients(
        self, model: Implementation, seed: int, given: Values, labels: Mapping[str, Array | None]
    ) -> tuple[float, dict[str, Array]]:
        """The loss and its gradients, from the checked model and a loss written in NumPy."""
        passes = Passes(self.case)
        request = replace(self.request, example=replace(self.request.example, seed=seed), drawn={})
        outputs = passes.run(model, given, replace(request, sources=())).outputs
        terms = dict(labels)
        if ADDED_LOSS in outputs:
            terms[ADDED_LOSS] = None
        total = 0.0
        for name, drawn in terms.items():
            loss, gradient = _loss(outputs[name], drawn)
            request.drawn[name, outputs[name].shape] = gradient
            total += loss
        return total, passes.run(model, given, request).gradients


def _outside_the_loss(first: FirstCalls, constant: frozenset[str]) -> set[str]:
    """Beside logits, what a model leaves in objects is its state, such as a cache."""
    floats = {name for name, info in first.infos.items() if info.dtype in FLOATS} - constant
    if floats - first.in_objects:
        return first.in_objects
    return {name for name in floats if is_write(name)}


def _drawn_labels(first: FirstCalls, constant: frozenset[str]) -> dict[str, Array | None]:
    """For each output in the loss. One that cannot be logits has None."""
    labels: dict[str, Array | None] = {}
    for name, info in first.infos.items():
        if info.dtype not in FLOATS or name in constant:
            continue
        labels[name] = None
        if len(info.shape) in (2, 3) and info.shape[-1] > 1:
            rng = values.generator(0, f"labels of {name}")
            labels[name] = rng.integers(info.shape[-1], size=info.shape[:-1])
    if not labels:
        raise CannotRun("it returns no tensor with a gradient, so there is no loss to train on")
    return labels


def _loss(output: Array, labels: Array | None) -> tuple[float, Array]:
    """The loss, and its gradient."""
    x = output.astype(np.float64)
    if not x.shape:
        return float(x), np.ones(())
    if labels is None:
        return float((x * x).mean()), 2 * x / x.size
    logs = special.log_softmax(x, axis=-1).reshape(labels.size, -1)
    right = np.arange(labels.size), labels.reshape(-1)
    gradient = np.exp(logs)
    gradient[right] -= 1
    return float(-logs[right].mean()), gradient.reshape(x.shape) / labels.size
