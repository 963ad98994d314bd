"""The check of a training scheme against its definition, step by step.

Each rank works out its own batch's gradient with the plain model, at its replica's real weights.
SGD and every scheme are linear in those, so ranks need only share sketches: sums of each tensor's
elements with random signs, which keep the size of any difference.
"""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
from numpy.linalg import norm

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks.checker import Checker
from pytest_dlbench.checks.faults import Fault, beyond, percent
from pytest_dlbench.checks.power import POOR_POWER, useful_powers
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.ranks.replicas import ReplicaComparison
from pytest_dlbench.checks.ranks.replicated_model import ReplicatedModel, Variables
from pytest_dlbench.checks.training.rules import clipping_factor, new_state
from pytest_dlbench.communication import Replicas
from pytest_dlbench.optimizers import State
from pytest_dlbench.results.records import Check
from pytest_dlbench.schemes import Round, Scheme

# A sketch of 64 sums gives a difference's norm to about 9%, which is 1 / sqrt(2 * 64).
_SKETCH_WIDTH = 64
# The signs repeat with a prime period, so that they line up with no tensor's rows.
_SIGNS = np.random.default_rng(0).choice([-1.0, 1.0], 65_537)
# Momentum first shows in the second step, and a wrong decay of it in the third.
_LEAST_STEPS = 3
# An update may be off by this share, or by this many of the precision's floors. The replicas and
# the plain model sum a gradient in different orders. Both values are empirical.
_LEAST_TOLERANCE = 2e-3
_FLOORS = 8
# An update that cancels keeps the rounding of terms as large as the other tensors' updates. So it
# is measured against at least their median over this. The value is empirical.
_MEDIAN_OVER_FAINTEST = 20
_LEAST_SCALE = 1e-30
# The first update is described as a mix of the ranks' gradients if that fits it to this share.
_MIX_RESIDUAL = 0.02


class SchemeChecker(Checker):
    """Checks a scheme's updates. Every rank sees the same sketches, so all come to one verdict.

    Its record adds to `model_check`, which is that of the plain model's step.
    """

    def __init__(self, model: ReplicatedModel, scheme: Scheme, model_check: Check | None) -> None:
        self._model = model
        self._case = model.step.case
        self._scheme = scheme
        self._model_check = model_check
        self._floor = max(_LEAST_TOLERANCE, _FLOORS * FORMATS[self._case.cell.precision].floor)
        self._power = 0.0
        self._worst_error = 0.0

    def check(self) -> Check:
        earlier = self._model_check
        assert earlier is not None
        start = time.perf_counter()
        comparison = self._comparison_of_new_replicas()
        held = comparison.require_equal_start()
        states: list[State] = []
        for number in range(1, max(_LEAST_STEPS, self._scheme.steps_in_a_round + 1) + 1):
            this_round = self._make_step(comparison, held, number, states)
            states = list(this_round.states)
            for replica, expected in enumerate(self._scheme.expected(this_round)):
                self._compare_updates(comparison, this_round, replica, expected)
            held = comparison.require_in_step(f"after step {number}")
        if self._scheme.synchronous:
            against = "one process on the combined batch"
        else:
            against = "its definition"
        return replace(
            earlier,
            against=f"{earlier.against}; the ranks against {against}",
            worst_error=max(earlier.worst_error, self._worst_error),
            power=max(earlier.power or 0.0, self._power),
            seconds=earlier.seconds + time.perf_counter() - start,
        )

    def replicas_for_timing(self) -> Replicas:
        """New replicas, which `check_again` later compares."""
        self._timed = self._comparison_of_new_replicas()
        return self._timed.replicas

    def check_again(self) -> None:
        self._timed.require_in_step("after timing")

    def _comparison_of_new_replicas(self) -> ReplicaComparison:
        return ReplicaComparison(self._model, self._scheme, self._model.replicas(self._scheme))

    def _make_step(
        self, comparison: ReplicaComparison, held: list[Variables], number: int, states: list[State]
    ) -> Round:
        """Returns the sketches of every replica's weights before and after, and of its gradient."""
        model = self._model
        replicas = comparison.replicas
        gradients = [
            self._gradient_sketch(variables, replica, number)
            for variables, replica in zip(held, replicas.numbers, strict=True)
        ]
        batches = model.batches(replicas.numbers, number)
        if self._case.adapter.seeds_cheaply:  # So that dropout draws the plain model's masks.
            self._case.adapter.seed(model.batch_seed(replicas.numbers[0], number))
        model.ranks.share(None, "the start of a step")
        replicas.step(batches)
        model.ranks.share(None, "the end of a step")
        own = [
            [_sketch(old[0]), gradient, _sketch(new[0])]
            for old, gradient, new in zip(held, gradients, replicas.variables(), strict=True)
        ]
        before, seen, after = zip(*comparison.of_every_replica(own, "a step"), strict=True)
        return Round(
            number,
            list(map(np.array, before)),
            [None if sketch is None else np.array(sketch) for sketch in seen],
            list(map(np.array, after)),
            model.step.recipe.optimizer,
            states or [new_state() for _ in before],
        )

    def _gradient_sketch(
        self, variables: Variables, replica: int, number: int
    ) -> list[float] | None:
        """None for a server that takes no batch."""
        model = self._model
        scheme = self._scheme
        if replica < scheme.servers and scheme.framework == "torch":
            return None
        own = model.plain_gradients(variables, replica, number)
        clipped = own
        clip = model.step.recipe.clip
        if clip and scheme.synchronous:
            # It is the mean that is clipped, and a sketch gives only about its norm.
            workers = range(scheme.workers(model.ranks.size))
            every = [model.plain_gradients(variables, worker, number) for worker in workers]
            clipped = [np.mean(parts, axis=0) for parts in zip(*every, strict=True)]
        factor = clipping_factor(clipped, clip)
        return [value * factor for value in _sketch(own)]

    def _by_tensor(self, sketch: Array) -> list[Array]:
        sizes = (self._case.initial[name].size for name in self._case.trainable)
        ends = list(accumulate(min(size, _SKETCH_WIDTH) for size in sizes))
        return np.split(sketch, ends[:-1])

    def _compare_updates(
        self, comparison: ReplicaComparison, this_round: Round, replica: int, expected: Array
    ) -> None:
        before = this_round.before[replica]
        updates = self._by_tensor(expected - before)
        errors = self._by_tensor(this_round.after[replica] - expected)
        faintest = statistics.median(float(norm(one)) for one in updates) / _MEDIAN_OVER_FAINTEST
        epsilon = FORMATS[self._case.cell.dtype].epsilon
        powers = []
        for name, weights, update, error in zip(
            self._case.trainable, self._by_tensor(before), updates, errors, strict=True
        ):
            scale = max(float(norm(update)), faintest, _LEAST_SCALE)
            # A sketch of a few elements can cancel, where their rounding does not.
            weight_size = float(max(norm(weights), norm(self._case.initial[name])))
            # An update is the difference of two stored weights, each of which is rounded once.
            allowed = self._floor + 2 * epsilon * weight_size / scale
            off = float(norm(error)) / scale
            if not off <= allowed:
                claim = f"rank {replica}'s update of {name} in step {this_round.number} is wrong"
                detail = beyond(off, allowed) if math.isfinite(off) else "not finite"
                advice = self._describe_mix(this_round, replica)
                comparison.fail(Fault(claim, detail, tensor=name, advice=advice))
            powers.append(allowed)
            if allowed < 2 * self._floor:  # Otherwise the error is mostly the weights' rounding.
                self._worst_error = max(self._worst_error, off)
        useful = useful_powers(powers)
        if useful is None:
            why = f"most updates are so small that they could be {percent(POOR_POWER)} off unseen"
            comparison.reporter.give_up(why, "Raise the learning rate")
        self._power = max(self._power, *useful)

    def _describe_mix(self, this_round: Round, replica: int) -> str:
        """What the first update is made of, which tells a sum or a dropped rank at a glance."""
        update = this_round.before[replica] - this_round.after[replica]
        used = update / this_round.sgd.learning_rate
        if this_round.number > 1 or not self._scheme.synchronous or not np.isfinite(used).all():
            return ""
        gradients = np.array(this_round.gradients).T
        shares = np.linalg.lstsq(gradients, used, rcond=None)[0]
        if norm(gradients @ shares - used) > _MIX_RESIDUAL * norm(used):
            return ""
        # Adding zero turns -0 into 0.
        shown = ", ".join(f"{round(share, 2) + 0:g}" for share in shares)
        mean = f"{1 / len(shares):.2g}"
        return f"It weighs the ranks' gradients by about {shown}, and a mean gives each {mean}."


def _sketch(arrays: Sequence[Array]) -> list[float]:
    sums: list[float] = []
    for array in arrays:
        signed = np.resize(_SIGNS, array.size) * array.reshape(-1)
        width = min(array.size, _SKETCH_WIDTH)
        sums += np.pad(signed, (0, -array.size % width)).reshape(-1, width).sum(0).tolist()
    return sums
