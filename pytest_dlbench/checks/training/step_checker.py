"""The check of a training step, against the checked gradient and NumPy's arithmetic."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from pytest_dlbench.adapter import Array, Stepper, SupportsEagerDraws, Tensor, adds_loss, require
from pytest_dlbench.checks import tolerance, values
from pytest_dlbench.checks.call_errors import explaining
from pytest_dlbench.checks.checker import CallChecker, Checker
from pytest_dlbench.checks.closeness import Tensors, require_close
from pytest_dlbench.checks.digests import AnswerDigests
from pytest_dlbench.checks.failure_message import FailureReporter
from pytest_dlbench.checks.faults import Fault, beyond
from pytest_dlbench.checks.implementation import Implementation
from pytest_dlbench.checks.model import own_draws
from pytest_dlbench.checks.model.agreement import AgreementCheck
from pytest_dlbench.checks.model.narrow_gradients import gradient_check
from pytest_dlbench.checks.model.passes import Passes
from pytest_dlbench.checks.precision import FORMATS, rounded
from pytest_dlbench.checks.request import Request
from pytest_dlbench.checks.tensor_names import ADDED_LOSS, LOSS, update_name
from pytest_dlbench.checks.training.optimizer_checker import check_on_small_tensors
from pytest_dlbench.checks.training.rules import clipping_factor, new_state
from pytest_dlbench.checks.training.step import TrainingStep
from pytest_dlbench.optimizers import Recipe, Sgd, placed
from pytest_dlbench.results.records import Check

# How far a step's effect on the loss may be from the rule's: this share, or this many of the
# precision's floors. Adam's first update is the gradient's sign, which rounding flips wherever the
# gradient is faint. Those elements weigh little in the effect. Both values are empirical.
_DESCENT_TOLERANCE = 0.02
_DESCENT_FLOORS = 16


class StepChecker(Checker):
    """Checks the loss and the updates of a step. Creating it makes the first step.

    The step's record is `gradient_check`, since the update is only as right as the gradient.
    """

    def __init__(
        self,
        model: CallChecker,
        gradient_check: Check | None,
        recipe: Recipe,
        seed: int,
        digests: AnswerDigests,
    ) -> None:
        self._case = model.case
        self._gradient_check = gradient_check
        self._seed = seed
        self._digests = digests
        self._reporter = FailureReporter(model.case.cell.precision, seed)
        self._passes = Passes(model.case)
        self._floor = FORMATS[model.first.precision].floor
        self._first_loss = np.zeros(())
        self._has_own_draws = False
        with self._comparing():
            self.step = TrainingStep(model.case, model.first, recipe)

    def check(self) -> Check:
        """Any optimizer but SGD magnifies the rounding error of a faint gradient without bound.

        So it is checked on its own, the step around it is checked with SGD in its place, and the
        two together have to lower the loss by as much as the rule would.
        """
        assert self._gradient_check is not None
        case = self._case
        recipe = self.step.recipe
        with self._comparing():
            if self._recognises_second_step():
                return self._gradient_check
            self._check_added_loss()
            if isinstance(recipe.optimizer, Sgd) and not recipe.reference:
                self._check_with_sgd(recipe, self.step.trainer, self.step.run)
                return self._gradient_check
        shapes = [self.step.first_values[name].shape for name in case.trainable]
        check_on_small_tensors(case.adapter, case.cell, recipe, self._seed, shapes)
        with self._comparing():
            with_sgd = Recipe(clip=recipe.clip)
            trainer, run = self.step.bind(case.kernel, with_sgd)
            run()
            self._check_with_sgd(with_sgd, trainer, run)
            self._check_descent()
        return self._gradient_check

    def check_again(self) -> None:
        with self._comparing("in a training step, after timing"):
            got = self._from_first_weights(self._case.kernel, self.step.run)
            require_close(got, {LOSS: self._first_loss}, self._floor)

    @contextmanager
    def _comparing(self, when: str = "in a training step") -> Iterator[None]:
        with (
            self._reporter.comparing(self._case.timed, when, "Change the model or its inputs"),
            explaining(self._case, "backward"),
        ):
            yield

    def _recognises_second_step(self) -> bool:
        """Whether an earlier process has checked its very loss and updates.

        If not, the optimizer is left as its first step left it.
        """
        if not self._digests.are_kept:
            return False
        kernel, step = self._case.kernel, self.step
        got = self._from_first_weights(kernel, step.run)
        if self._digests.recognise("second step", got):
            self._first_loss = got[LOSS]
            return True
        self._first_step(kernel, step.trainer, step.run)
        return False

    def _check_added_loss(self) -> None:
        """It is no output, so the model's check has not seen its gradient."""
        layers = [modules for modules in self._case.kernel.modules if adds_loss(modules)]
        if not layers:
            return
        request = self.step.request
        try:
            self._check_added_loss_gradient(request)
        except Fault:
            if not layers[0].stops_gradients(partial(self._forward, request)):
                raise
            # A commitment loss or a fixed target is not meant to have its derivative for a
            # gradient. The weights' regularizers still are, and can be had without the rest.
            self._check_added_loss_gradient(replace(request, weight_penalty=True))

    def _forward(self, request: Request) -> Tensors:
        forward = replace(request, sources=(), record=False)
        return self._passes.run(self._passes.as_timed, self.step.first_values, forward).outputs

    def _check_added_loss_gradient(self, request: Request) -> None:
        outputs = self._forward(request)
        if ADDED_LOSS not in outputs:
            return
        # Weights of zero would hide a regularizer's factor, and sit on the kink of an L1.
        given = dict(self.step.first_values)
        for name in self._case.trainable:
            given[name] = values.varied(given[name], self._seed, name)
        alone = replace(request, constant=frozenset(outputs) - {ADDED_LOSS}, drawn={})
        try:
            gradients = gradient_check(self._passes, given, alone)
        except Fault:
            return  # It refuses float64, so its own check did without finite differences too.
        try:
            gradients.verify()
        except Fault as fault:
            raise Fault(f"the gradient of {ADDED_LOSS} is wrong", fault.detail) from None

    def _check_with_sgd(self, recipe: Recipe, trainer: Stepper, run: Callable[[], Tensor]) -> None:
        """`run` has made one step. The second from the same weights shows the momentum too."""
        case = self._case
        epsilon = FORMATS[case.cell.dtype].epsilon
        one_rounding = {
            update_name(name): epsilon * tolerance.rms(self.step.first_values[name])
            for name in case.trainable
        }

        def timed_step(dtype: str | None) -> Tensors:
            if dtype is None:
                return self._second_step(case.kernel, trainer, run)
            model = replace(self._passes.as_timed, dtype=dtype, under_test=False, mixed=False)
            with case.adapter.exploring(dtype, True):
                return self._second_step(model, *self.step.bind(model, recipe))

        expected = partial(self._expected_of_sgd, recipe.optimizer)
        agreement = AgreementCheck(
            self._passes, self.step.precision, expected, timed_step, one_rounding
        )
        got = self._from_first_weights(case.kernel, run)
        agreement.require(got)
        self._first_loss = got[LOSS]
        if agreement.has_own_draws:
            self._check_own_draws()

    def _first_step(
        self, model: Implementation, trainer: Stepper, run: Callable[[], Tensor]
    ) -> None:
        trainer.reset()
        model.load(self.step.first_values, self.step.request)
        run()

    def _second_step(
        self, model: Implementation, trainer: Stepper, run: Callable[[], Tensor]
    ) -> Tensors:
        """That of a new optimizer, from the same weights and seed as its first."""
        self._first_step(model, trainer, run)
        return self._from_first_weights(model, run)

    def _check_own_draws(self) -> None:
        """Compiled alone, the model runs the code that the step has compiled."""
        step = self.step
        compiled = replace(self._case.kernel, mode=self._case.cell.mode, compiled={})
        own_draws.require_sound_draws(
            self._passes, compiled, step.first_values, step.request, step.precision
        )
        self._has_own_draws = True
        record = self._gradient_check
        if record and own_draws.NOTE not in record.notes:
            self._gradient_check = replace(record, notes=[*record.notes, own_draws.NOTE])

    def _expected_of_sgd(self, sgd: Sgd, model: Implementation, seed_offset: int) -> Tensors:
        loss, gradients = self._clipped_gradients(model, seed_offset)
        rate = sgd.learning_rate * (1 + sgd.momentum)
        expected: dict[str, Array] = {LOSS: np.array(loss)}
        # Each gradient is let go once it has been used, since a model's are large.
        for name in list(gradients):
            start = self.step.first_values[name]
            moved = rounded(start - rate * gradients.pop(name), model.dtype)
            expected[update_name(name)] = self._constrained(name, moved, model.dtype) - start
        return expected

    def _check_descent(self) -> None:
        case = self._case
        rule = self.step.recipe.rule
        assert rule is not None
        rule = placed(rule, self.step.adapter.epsilon_at(rule))
        self.step.trainer.reset()
        got = self._from_first_weights(case.kernel, self.step.run)
        require_close(got, {LOSS: self._first_loss}, self._floor)
        if self._has_own_draws:
            self.step.trainer.reset()
            with require(case.adapter, SupportsEagerDraws).with_eager_draws():
                got = self._from_first_weights(case.kernel, self.step.run)
        _, gradients = self._clipped_gradients(self._passes.as_timed, 0)
        effect = 0.0
        expected = 0.0
        for name, gradient in gradients.items():
            start = self.step.first_values[name]
            moved = rule(start.astype(float), gradient.astype(float), new_state(step=1))
            moved = self._constrained(name, rounded(moved, case.cell.dtype), case.cell.dtype)
            expected += float(np.vdot(gradient, moved - start))
            effect += float(np.vdot(gradient, got[update_name(name)]))
        allowed = max(_DESCENT_TOLERANCE, _DESCENT_FLOORS * self._floor)
        if not abs(effect - expected) <= allowed * abs(expected):
            error = abs(effect / expected - 1) if expected else math.inf
            detail = f"its effect on the loss is {beyond(error, allowed)}"
            raise Fault("the update is wrong", detail)

    def _constrained(self, name: str, weights: Array, dtype: str) -> Array:
        if name not in self.step.constraints:
            return weights
        adapter = self._case.adapter
        tensor = adapter.tensor(weights, dtype, self._case.cell.device)
        return adapter.to_numpy(self.step.constraints[name](tensor))

    def _from_first_weights(self, model: Implementation, run: Callable[[], Tensor]) -> Tensors:
        """The loss and the updates of one step."""
        adapter = self._case.adapter
        start = self.step.first_values
        model.load(start, self.step.request)
        found = {LOSS: adapter.to_numpy(run())}
        for name, variable in model.variables:
            if name in self._case.trainable:
                found[update_name(name)] = adapter.to_numpy(variable.tensor) - start[name]
        return found

    def _clipped_gradients(
        self, model: Implementation, seed_offset: int
    ) -> tuple[float, dict[str, Array]]:
        """The loss and the gradients on the timed batch."""
        step = self.step
        seed = step.request.example.seed + seed_offset
        loss, gradients = step.checked_gradients(model, seed, step.first_values, step.labels)
        factor = clipping_factor(gradients.values(), step.recipe.clip)
        if factor < 1:
            gradients = {name: gradients.pop(name) * factor for name in list(gradients)}
        return loss, gradients
