"""A training scheme against its definition, step by step.

Each rank works out its own batch's gradient with the plain model, at its replica's real weights.
SGD and every scheme are linear in those, so ranks need only share sketches: sums of each tensor's
elements with random signs, which keep the size of any difference.
"""

import math
import statistics
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.benchmark.ranks.team import Team, Variables
from pytest_dlbench.checks.explanation import cannot_vouch, failed
from pytest_dlbench.checks.faults import Fault, beyond, percent
from pytest_dlbench.checks.optimizer import new_state
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.step import clipping
from pytest_dlbench.communication import Replicas, name_ranks
from pytest_dlbench.errors import CheckFailed
from pytest_dlbench.schemes import Round, Scheme

_WIDTH, _PERIOD = 64, 65_537
_SIGNS = np.random.default_rng(0).choice([-1.0, 1.0], _PERIOD)
_FLOOR, _BLUNT, _STEPS = 2e-3, 0.25, 3
_START_ALIKE = "Seed every rank alike before the model is made, or broadcast rank 0's weights."


def _sketch(arrays: Sequence[Array]) -> list[float]:
    found: list[float] = []
    for array in arrays:
        signed = np.resize(_SIGNS, array.size) * array.reshape(-1)
        width = min(array.size, _WIDTH)
        found += np.pad(signed, (0, -array.size % width)).reshape(-1, width).sum(0).tolist()
    return found


def digest(arrays: Sequence[Array]) -> list[int]:
    return [zlib.crc32(np.ascontiguousarray(array).data) for array in arrays]


@dataclass
class SchemeCheck:
    """Every rank sees the same sketches, so all of them raise `CheckFailed`, or none."""

    team: Team
    scheme: Scheme
    replicas: Replicas
    power: float = 0.0
    error: float = 0.0

    def _fail(self, fault: Fault) -> CheckFailed:
        case = self.team.step.case
        when = f"{self.scheme} on {self.team.ranks.size} ranks"
        return failed(fault, case.timed, case.cell.precision, self.team.seed, when)

    def _everyones(self, own: Sequence[object], label: str) -> list[object]:
        return [one for theirs in self.team.ranks.share(own, label) for one in theirs]

    def require_equal(self, when: str) -> list[Variables]:
        """Returns this process's variables."""
        held = self.replicas.variables()
        own = [(digest(w), all(np.isfinite(a).all() for a in w)) for w, _ in held]
        every: list[tuple[list[int], bool]] = self._everyones(own, "comparing replicas")  # type: ignore[assignment]
        if not all(finite for _, finite in every):
            detail = "the exchange gave a NaN, or the learning rate is too high"
            raise self._fail(Fault(f"the weights are not finite {when}", detail))
        if self.scheme.synchronous or when == "at the start":
            for index, name in enumerate(self.team.step.case.trainable):
                if odd := [
                    r for r, (sums, _) in enumerate(every) if sums[index] != every[0][0][index]
                ]:
                    detail = f"{name} on {name_ranks(odd)} differs from rank 0's"
                    advice = _START_ALIKE * (when == "at the start")
                    raise self._fail(
                        Fault(
                            f"the replicas are not equal {when}", detail, tensor=name, advice=advice
                        )
                    )
        return held

    def verify(self) -> None:
        team, held = self.team, self.require_equal("at the start")
        adapter, numbers, states = team.step.case.adapter, self.replicas.numbers, None
        for turn in range(1, max(_STEPS, self.scheme.steps_in_a_round + 1) + 1):
            gradients = [self._gradient(v, n, turn) for v, n in zip(held, numbers, strict=True)]
            batches = team.batches(numbers, turn)
            if adapter.seeds_cheaply:  # So that dropout draws the plain model's masks.
                adapter.seed(team.batch_seed(numbers[0], turn))
            team.ranks.share(None, "the start of a step")
            self.replicas.step(batches)
            team.ranks.share(None, "the end of a step")
            moved = self.replicas.variables()
            own = [
                [_sketch(a[0]), g, _sketch(b[0])]
                for a, g, b in zip(held, gradients, moved, strict=True)
            ]
            before, seen, after = zip(*self._everyones(own, "a step"), strict=True)
            states = states or [new_state() for _ in before]
            arrays = [None if sketch is None else np.array(sketch) for sketch in seen]
            sgd = team.step.recipe.optimizer
            self._judge(Round(turn, np.array(before), arrays, np.array(after), sgd, states))  # type: ignore[arg-type]
            held = self.require_equal(f"after step {turn}")

    def _gradient(self, variables: Variables, number: int, turn: int) -> list[float] | None:
        team, scheme = self.team, self.scheme
        if number < scheme.servers and scheme.framework == "torch":
            return None
        own = whole = team.gradients(variables, number, turn)
        if (clip := team.step.recipe.clip) and scheme.synchronous:
            # It is the mean that is clipped, and a sketch gives only about its norm.
            count = scheme.workers(team.ranks.size)
            every = zip(*(team.gradients(variables, n, turn) for n in range(count)), strict=True)
            whole = [np.mean(parts, axis=0) for parts in every]
        return (np.array(_sketch(own)) * clipping(whole, clip)).tolist()  # type: ignore[no-any-return]

    def _judge(self, now: Round) -> None:
        case = self.team.step.case
        ends = list(accumulate(min(case.initial[name].size, _WIDTH) for name in case.trainable))
        epsilon, norm = FORMATS[case.cell.dtype].epsilon, np.linalg.norm
        floor = max(_FLOOR, 8 * FORMATS[case.cell.precision].floor)
        for replica, expected in enumerate(self.scheme.expected(now)):
            before, after = now.before[replica], now.after[replica]
            parts = [np.split(a, ends[:-1]) for a in (before, expected - before, after - expected)]
            faint = statistics.median(float(norm(update)) for update in parts[1]) / 20
            powers = []
            for name, weights, update, error in zip(case.trainable, *parts, strict=True):
                # A sketch of a few elements can cancel, where their rounding does not.
                size, grain = (
                    max(float(norm(update)), faint, 1e-30),
                    max(norm(weights), norm(case.initial[name])),
                )
                allowed, off = floor + 2 * epsilon * float(grain) / size, float(norm(error)) / size
                if not off <= allowed:
                    claim = f"rank {replica}'s update of {name} in step {now.number} is wrong"
                    detail = beyond(off, allowed) if math.isfinite(off) else "not finite"
                    raise self._fail(
                        Fault(claim, detail, tensor=name, advice=self._shares(now, replica))
                    )
                powers.append(allowed)
                self.error = max(self.error, off if allowed < 2 * floor else 0.0)
            sharp = [power for power in powers if power < _BLUNT]
            if len(sharp) < len(powers) / 2:
                why = f"most updates are so small that they could be {percent(_BLUNT)} off unseen"
                raise cannot_vouch(why, "Raise the learning rate", self.team.seed)
            self.power = max(self.power, *sharp)

    def _shares(self, now: Round, replica: int) -> str:
        """What the first update is made of, which tells a sum or a dropped rank at a glance."""
        moved = (now.before[replica] - now.after[replica]) / now.sgd.learning_rate
        if now.number > 1 or not self.scheme.synchronous or not np.isfinite(moved).all():
            return ""
        gradients = np.array(now.gradients).T
        weights = np.linalg.lstsq(gradients, moved, rcond=None)[0]
        if np.linalg.norm(gradients @ weights - moved) > 0.02 * np.linalg.norm(moved):
            return ""  # It is no one mix of them.
        shown = ", ".join(f"{round(weight, 2) + 0:g}" for weight in weights)
        mean = f"{1 / len(weights):.2g}"
        return f"It weighs the ranks' gradients by about {shown}, and a mean gives each {mean}."
