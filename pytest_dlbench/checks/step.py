"""A training step, checked against the gradient that passed the gate, in NumPy's arithmetic."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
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
    adds_loss,
    constraint_of,
    require,
)
from pytest_dlbench.checks import optimizer, tolerance, values
from pytest_dlbench.checks.call_errors import explaining
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.closeness import Tensors, require_close
from pytest_dlbench.checks.explanation import cannot_vouch, failed
from pytest_dlbench.checks.faults import Discard, Fault, beyond
from pytest_dlbench.checks.first_call import FirstCalls
from pytest_dlbench.checks.implementation import Implementation
from pytest_dlbench.checks.model.agreement import AgreementCheck
from pytest_dlbench.checks.model.gradients import ModelGradientCheck
from pytest_dlbench.checks.model.passes import Passes
from pytest_dlbench.checks.precision import FORMATS, rounded
from pytest_dlbench.checks.process import own_numpy
from pytest_dlbench.checks.request import Request, Values
from pytest_dlbench.checks.tensor_names import ADDED_LOSS, is_write, update_name
from pytest_dlbench.errors import CannotRun, DlbenchError
from pytest_dlbench.optimizers import Recipe, Sgd, placed

_DESCENT = 0.02


class Step:
    """Makes the first step. Every method raises `CheckFailed` if the step is wrong.

    The loss is summed over the outputs. A scalar is its own loss, a tensor with several columns is
    taken for logits, against drawn labels, and any other gives its mean square. A Keras
    model's regularizers and added losses are part of it, and its constraints follow the update.
    """

    def __init__(self, case: Case, first: FirstCalls, recipe: Recipe, seed: int) -> None:
        if not (case.trainable and first.has_backward):
            raise CannotRun("it has no parameters with a gradient, so there is nothing to train")
        self.case, self.recipe, self._seed, self._precision = case, recipe, seed, first.precision
        self._adapter = require(case.adapter, SupportsTraining)
        self._values = case.values(case.timed)
        request = first.request(case.timed, "backward")
        self._request = replace(
            request,
            sources=tuple(case.trainable),
            constant=request.constant | _outside_the_loss(first, request.constant),
            state_only=True,
            added_loss=True,
        )
        self._overwritten = first.overwritten | case.arguments.inplace
        self.labels = {
            name: _labels(name, info.shape)
            for name, info in first.infos.items()
            if info.dtype in FLOATS and name not in self._request.constant
        }
        if not self.labels:
            raise CannotRun("it returns no tensor with a gradient, so there is no loss to train on")
        self._shapes = {name: info.shape for name, info in first.infos.items()}
        self._loss = np.zeros(())
        self._constraints: dict[str, Callable[[Tensor], Tensor]] = {
            name: constraint
            for name, variable in case.kernel.variables
            if name in case.trainable and (constraint := constraint_of(variable))
        }
        self.tensors = case.kernel.stage(self._values, case.timed).tensors
        self.warmed_arguments: dict[str, Any] = {}
        # What an object keeps with a gradient depends on the weights, which every step changes.
        if not any(is_write(name) for name in first.infos.keys() - request.constant):
            case.kernel.load(self._values, self._request)
            self.warmed_arguments = case.kernel.warmed_arguments(self.tensors, self._request)
        if self.warmed_arguments and case.arguments.changed <= self.warmed_arguments.keys():
            owner = case.arguments.owner
            self._overwritten = {
                name for name in first.written if owner(name) not in self.warmed_arguments
            }
        with self._judging():
            self.trainer, self.run = self._bind(case.kernel, recipe)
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

    @contextmanager
    def _judging(self, when: str = "in a training step") -> Iterator[None]:
        try:
            with own_numpy(), explaining(self.case, "backward"):
                yield
        except Fault as fault:
            timed, precision = self.case.timed, self.case.cell.precision
            raise failed(fault, timed, precision, self._seed, when) from fault.__cause__
        except Discard as discard:
            raise cannot_vouch(str(discard), "Change the model or its inputs", self._seed) from None

    def _bind(self, side: Implementation, recipe: Recipe) -> tuple[Stepper, Callable[[], Tensor]]:
        """A new optimizer's trainer, and its step on the timed batch."""
        case, adapter = self.case, self._adapter
        fn = side.load(self._values, self._request)
        labels = {
            name: None if drawn is None else adapter.tensor(drawn, "int64", side.device)
            for name, drawn in self.labels.items()
        }

        def loss(result: Any, labels: Mapping[str, Tensor | None]) -> Tensor:
            found = side.named(result)
            terms = [
                adapter.loss(found[name], drawn) if len(found[name].shape) else found[name]
                for name, drawn in labels.items()
            ]
            return side.with_added_loss(reduce(add, terms))

        trainable = [v.tensor for name, v in side.variables if name in case.trainable]
        state = [v.tensor for name, v in side.variables if name not in case.trainable]
        mode = case.cell.mode or "eager"
        tensors = self.tensors if side.under_test else side.stage(self._values, case.timed).tensors
        constraints = [self._constraints.get(n) for n, _ in side.variables if n in case.trainable]
        options: dict[str, Any] = {"constraints": constraints} if self._constraints else {}
        trainer = adapter.trainer(fn, loss, trainable, state, recipe, mode, **options)
        overwritten = self._overwritten & tensors.keys()
        used = self.warmed_arguments if side.under_test else {}
        if not overwritten and case.arguments.changed <= used.keys():
            args, kwargs = case.arguments.fill(tensors, used)
            return trainer, partial(trainer.step, labels, *args, **kwargs)

        def on_copies() -> Tensor:
            copies = {name: adapter.copy(tensors[name]) for name in overwritten}
            args, kwargs = case.arguments.fill(tensors | copies, used)
            return trainer.step(labels, *args, **kwargs)

        return trainer, on_copies

    def rewind(self) -> None:
        """Put the first weights back. Many steps on one batch would end in zeros or infinities."""
        self.case.kernel.load(self._values, replace(self._request, seeded=False))

    def verify(self) -> None:
        """Any optimizer but SGD magnifies the rounding error of a faint gradient without bound.

        So it is checked on its own, the step around it is checked with SGD in its place, and the
        two together have to lower the loss by as much as the rule would.
        """
        case, recipe = self.case, self.recipe
        with self._judging():
            self._verify_added_loss()
        if isinstance(recipe.optimizer, Sgd) and not recipe.reference:
            self._verify_with_sgd(recipe, self.run)
            return
        shapes = [self._values[name].shape for name in case.trainable]
        optimizer.Gate(case.adapter, case.cell, recipe, self._seed).verify_like(shapes)
        stand_in = Recipe(clip=recipe.clip)
        with self._judging():
            _, run = self._bind(case.kernel, stand_in)
            run()
        self._verify_with_sgd(stand_in, run)
        with self._judging():
            self._verify_descent()

    def _verify_added_loss(self) -> None:
        """It is no output, so the gate has not seen its gradient."""
        passes = Passes(self.case)
        layers = [modules for modules in self.case.kernel.modules if adds_loss(modules)]
        if not layers:
            return
        try:
            self._verify_slopes(passes, self._request)
        except Fault:
            forward = replace(self._request, sources=(), record=False)
            if not layers[0].stops_gradients(
                lambda: passes.run(passes.as_timed, self._values, forward)
            ):
                raise
            # A commitment loss or a fixed target is not meant to have its derivative for a
            # gradient. The weights' regularizers still are, and can be had without the rest.
            self._verify_slopes(passes, replace(self._request, weight_penalty=True))

    def _verify_slopes(self, passes: Passes, request: Request) -> None:
        case, forward = self.case, replace(request, sources=(), record=False)
        outputs = passes.run(passes.as_timed, self._values, forward).outputs
        if ADDED_LOSS not in outputs:
            return
        # Weights of zero would hide a regularizer's factor, and sit on the kink of an L1.
        given = {
            name: values.varied(array, self._seed, name) if name in case.trainable else array
            for name, array in self._values.items()
        }
        alone = replace(request, constant=frozenset(outputs) - {ADDED_LOSS}, drawn={})
        try:
            slopes = ModelGradientCheck(passes, given, alone)
        except Fault:
            return  # It refuses float64, and the gate has done without finite differences too.
        try:
            slopes.verify()
        except Fault as fault:
            raise Fault(f"the gradient of {ADDED_LOSS} is wrong", fault.detail) from None

    def _constrained(self, name: str, weights: Array, dtype: str) -> Array:
        if name not in self._constraints:
            return weights
        adapter = self.case.adapter
        tensor = adapter.tensor(weights, dtype, self.case.cell.device)
        return adapter.to_numpy(self._constraints[name](tensor))

    def _verify_descent(self) -> None:
        case, rule = self.case, self.recipe.rule
        assert rule is not None
        rule = placed(rule, self._adapter.epsilon_at(rule))
        self.trainer.reset()
        got = self._take(case.kernel, self.run)
        require_close(got, {"loss": self._loss}, FORMATS[self._precision].floor)
        passes = Passes(case)
        fall = expected = 0.0
        for name, gradient in self._gradients(passes, passes.as_timed, 0)[1].items():
            start, state = self._values[name], optimizer.new_state(step=1)
            moved = rounded(
                rule(start.astype(float), gradient.astype(float), state), case.cell.dtype
            )
            moved = self._constrained(name, moved, case.cell.dtype)
            expected += float(np.vdot(gradient, moved - start))
            fall += float(np.vdot(gradient, got[update_name(name)]))
        allowed = max(_DESCENT, 16 * FORMATS[self._precision].floor)
        if not abs(fall - expected) <= allowed * abs(expected):
            error = abs(fall / expected - 1) if expected else math.inf
            raise Fault(
                "the update is wrong", f"its effect on the loss is {beyond(error, allowed)}"
            )

    def _verify_with_sgd(self, recipe: Recipe, run: Callable[[], Tensor]) -> None:
        """`run` has made one step. The second from the same weights shows the momentum too."""
        epsilon = FORMATS[self.case.cell.dtype].epsilon
        grain = {
            update_name(n): epsilon * tolerance.rms(self._values[n]) for n in self.case.trainable
        }
        passes = Passes(self.case)

        def widened() -> Tensors:
            with self.case.adapter.exploring("fp64", True):
                _, wide = self._bind(passes.in_fp64, recipe)
                wide()
                return self._take(passes.in_fp64, wide)

        with self._judging():
            agreement = AgreementCheck(
                passes,
                self._precision,
                partial(self._expected, recipe.optimizer, passes),
                widened,
                grain,
            )
            got = self._take(self.case.kernel, run)
            agreement.require(got)
            self._loss = got["loss"]

    def recheck(self) -> None:
        with self._judging("in a training step, after timing"):
            got = self._take(self.case.kernel, self.run)
            require_close(got, {"loss": self._loss}, FORMATS[self._precision].floor)

    def _take(self, side: Implementation, run: Callable[[], Tensor]) -> Tensors:
        adapter = self.case.adapter
        side.load(self._values, self._request)
        found = {"loss": adapter.to_numpy(run())}
        for name, variable in side.variables:
            if name in self.case.trainable:
                found[update_name(name)] = adapter.to_numpy(variable.tensor) - self._values[name]
        return found

    def gradients(
        self,
        passes: Passes,
        side: Implementation,
        seed: int,
        given: Values,
        labels: Mapping[str, Array | None],
    ) -> tuple[float, dict[str, Array]]:
        """The loss and its gradients, by the model that passed the gate."""
        request = replace(
            self._request, example=replace(self._request.example, seed=seed), drawn={}
        )
        outputs = passes.run(side, given, replace(request, sources=())).outputs
        total = 0.0
        added = {ADDED_LOSS: None} if ADDED_LOSS in outputs else {}
        for name, drawn in {**labels, **added}.items():
            loss, request.drawn[name, outputs[name].shape] = _loss(outputs[name], drawn)
            total += loss
        return total, passes.run(side, given, request).gradients

    def _gradients(
        self, passes: Passes, side: Implementation, offset: int
    ) -> tuple[float, dict[str, Array]]:
        """On the timed batch, and after clipping."""
        seed = self._request.example.seed + offset
        total, gradients = self.gradients(passes, side, seed, self._values, self.labels)
        if (factor := clipping(gradients.values(), self.recipe.clip)) < 1:
            gradients = {name: gradients.pop(name) * factor for name in list(gradients)}
        return total, gradients

    def _expected(self, sgd: Sgd, passes: Passes, side: Implementation, offset: int) -> Tensors:
        total, gradients = self._gradients(passes, side, offset)
        rate = sgd.learning_rate * (1 + sgd.momentum)
        found: dict[str, Array] = {"loss": np.array(total)}
        for name in list(gradients):
            start, moved = self._values[name], gradients.pop(name)
            moved = self._constrained(name, rounded(start - rate * moved, side.dtype), side.dtype)
            found[update_name(name)] = moved - start
        return found


def clipping(gradients: Iterable[Array], clip: float | None) -> float:
    """The factor that limits their norm."""
    norm = math.sqrt(sum(tolerance.rms(g) ** 2 * g.size for g in gradients)) if clip else 0.0
    return clip / norm if clip and norm > clip else 1.0


def _outside_the_loss(first: FirstCalls, constant: frozenset[str]) -> set[str]:
    """Beside logits, what a model leaves in objects is its state, such as a cache."""
    floats = {name for name, info in first.infos.items() if info.dtype in FLOATS} - constant
    if floats - first.in_objects:
        return first.in_objects
    return {name for name in floats if is_write(name)}


def _labels(name: str, shape: Shape) -> Array | None:
    if len(shape) not in (2, 3) or shape[-1] < 2:
        return None
    return values.generator(0, f"labels of {name}").integers(shape[-1], size=shape[:-1])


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
