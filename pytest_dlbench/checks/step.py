"""A training step, checked against the gradient that passed the gate, in NumPy's arithmetic."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np
from scipy import special

from pytest_dlbench.adapter import FLOATS, Array, Shape, Tensor
from pytest_dlbench.checks import tolerance, values
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.explanation import cannot_vouch, failed
from pytest_dlbench.checks.faults import Discard, Fault
from pytest_dlbench.checks.first_call import FirstCalls, explaining
from pytest_dlbench.checks.model.agreement import Agreement, Tensors, require_close
from pytest_dlbench.checks.model.passes import Passes
from pytest_dlbench.checks.precision import FORMATS, rounded
from pytest_dlbench.checks.process import own_numpy
from pytest_dlbench.checks.side import Side
from pytest_dlbench.errors import CannotRun
from pytest_dlbench.settings import Recipe


class Step:
    """Makes the first step. Every method raises `CheckFailed` if the step is wrong.

    The loss is summed over the outputs. A scalar is its own loss, a tensor with several columns is
    taken for logits, against drawn labels, and any other gives its mean square.
    """

    def __init__(self, case: Case, first: FirstCalls, recipe: Recipe, seed: int) -> None:
        if not (case.trainable and first.has_backward):
            raise CannotRun("it has no parameters with a gradient, so there is nothing to train")
        self.case, self._recipe, self._seed, self._precision = case, recipe, seed, first.precision
        self._values = case.values(case.timed)
        self._request = replace(
            first.request(case.timed, "backward"), sources=tuple(case.trainable), state_only=True
        )
        self._labels = {
            name: _labels(name, info.shape)
            for name, info in first.infos.items()
            if info.dtype in FLOATS and name not in self._request.constant
        }
        self._loss = np.zeros(())
        self.tensors = case.kernel.stage(self._values, case.timed).tensors
        with self._judging():
            self.run = self._bind(case.kernel)
            _, self.first_call = case.kernel.first_call(self.run)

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

    def _bind(self, side: Side) -> Callable[[], Tensor]:
        """A step with a new optimizer."""
        case, adapter = self.case, self.case.adapter
        fn = side.load(self._values, self._request)
        labels = {
            name: None if drawn is None else adapter.tensor(drawn, "int64", side.device)
            for name, drawn in self._labels.items()
        }

        def loss(result: Any) -> Tensor:
            found = side.named(result)
            terms = (
                adapter.loss(found[name], drawn) if len(found[name].shape) else found[name]
                for name, drawn in labels.items()
            )
            return reduce(add, terms)

        trainable = [v.tensor for name, v in side.variables if name in case.trainable]
        state = [v.tensor for name, v in side.variables if name not in case.trainable]
        mode = case.cell.mode or "eager"
        tensors = self.tensors if side.under_test else side.stage(self._values, case.timed).tensors
        args, kwargs = case.arguments.fill(tensors)
        return partial(
            adapter.trainer(fn, loss, trainable, state, self._recipe, mode), *args, **kwargs
        )

    def rewind(self) -> None:
        """Put the first weights back. Many steps on one batch would end in zeros or infinities."""
        self.case.kernel.load(self._values, replace(self._request, seeded=False))

    def verify(self) -> None:
        """The second step from the same weights shows the momentum too."""
        epsilon = FORMATS[self.case.cell.dtype].epsilon
        grain = {
            f"update of {n}": epsilon * tolerance.rms(self._values[n]) for n in self.case.trainable
        }
        passes = Passes(self.case)

        def widened() -> Tensors:
            with self.case.adapter.exploring("fp64", True):
                run = self._bind(passes.wide)
                run()
                return self._take(passes.wide, run)

        with self._judging():
            agreement = Agreement(
                passes, self._precision, partial(self._expected, passes), widened, grain
            )
            got = self._take(self.case.kernel, self.run)
            agreement.require(got)
            self._loss = got["loss"]

    def recheck(self) -> None:
        with self._judging("in a training step, after timing"):
            got = self._take(self.case.kernel, self.run)
            require_close(got, {"loss": self._loss}, FORMATS[self._precision].floor)

    def _take(self, side: Side, run: Callable[[], Tensor]) -> Tensors:
        adapter = self.case.adapter
        side.load(self._values, self._request)
        found = {"loss": adapter.to_numpy(run())}
        for name, variable in side.variables:
            if name in self.case.trainable:
                found[f"update of {name}"] = adapter.to_numpy(variable.tensor) - self._values[name]
        return found

    def _expected(self, passes: Passes, side: Side, offset: int) -> Tensors:
        recipe, example = self._recipe, self._request.example
        request = replace(
            self._request, example=replace(example, seed=example.seed + offset), drawn={}
        )
        outputs = passes.run(side, self._values, replace(request, sources=())).outputs
        total = 0.0
        for name, labels in self._labels.items():
            loss, request.drawn[name, outputs[name].shape] = _loss(outputs[name], labels)
            total += loss
        gradients = passes.run(side, self._values, request).gradients
        norm = math.sqrt(sum(tolerance.rms(g) ** 2 * g.size for g in gradients.values()))
        rate = recipe.learning_rate * (1 + recipe.momentum)
        rate *= min(1.0, recipe.clip / norm) if recipe.clip and norm else 1.0
        found: dict[str, Array] = {"loss": np.array(total)}
        for name in list(gradients):
            start, moved = self._values[name], gradients.pop(name)
            moved = rounded(start - rate * moved, side.dtype)
            found[f"update of {name}"] = moved - start
        return found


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
