"""Kinks and ties, where more than one answer is right.

An element is *at* a kink if the truth jumps when the inputs move by next to nothing. Any valid
subgradient is right there, so such elements are set aside and put to two other tests. An element
is *near* a kink if the truth jumps within a few rounding errors, and may then land on either side.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import values
from pytest_dlbench.checks.faults import Fault
from pytest_dlbench.checks.kernel.expectation import Expectation, Tensors
from pytest_dlbench.checks.precision import FORMATS

# A change of this share of a tensor's scale, for a step a thousand times smaller, is a jump.
_JUMP = 2**-10


@dataclass(frozen=True)
class Excused:
    """The kernel's tensors, moved onto the truth as far as `exact` and `near` kinks allow."""

    exact: Tensors
    near: Tensors
    saw_kinks: bool = False


def excuse(trial: Expectation, got: Tensors, suspects: Sequence[str]) -> Excused:
    """Raises `Fault` if the kernel's choice at a kink is no subgradient."""
    names = [name for name in got if name in suspects or name in trial.gradient_names]
    truth = {name: trial.defined(name, trial.truth[name]).astype(np.float64) for name in names}
    wrong = {name: trial.defined(name, got[name]) - truth[name] for name in names}
    jumps = {name: np.zeros(truth[name].shape) for name in names}
    bends = {name: np.zeros(truth[name].shape) for name in names}
    sums = _TiedSums(trial, [name for name in names if name in trial.gradient_names])
    small = trial.is_small
    left, stalled = None, 0
    excused = Excused(got, got)
    # If the truth is the kernel's own and has changed with use, every sample would seem a jump.
    again = trial.attempt(trial.values) or {}
    if any(trial.excess(name, again[name]) > 1 for name in again.keys() & suspects):
        return excused
    for index, steps in zip(range(64 if small else 16), _directions(trial, wrong), strict=False):
        for sample in _both_ways(trial, steps):
            for name in sample.keys() & jumps.keys():
                # An output is exact at a tie. Only the choice of an index is free.
                if name in trial.gradient_names or sample[name].dtype.kind != "f":
                    jumps[name] = np.fmax(jumps[name], np.abs(sample[name] - truth[name]))
            sums.observe(
                {name: sample[name] - truth[name] for name in sums.names if name in sample}
            )
        nudges = trial.nudges(
            f"kink {index}", (2 if index < 3 else 4) * FORMATS[trial.precision].epsilon, True
        )
        up, down = _both_ways(trial, nudges)
        both = up.keys() & down.keys() & bends.keys()
        curves = {name: 1.0 * up[name] + down[name] - 2 * truth[name] for name in both}
        for name, curve in curves.items():
            bends[name] = np.fmax(bends[name], np.abs(curve))
        sums.observe(curves)
        free = {name: _at_kink(trial, name, wrong[name], jumps[name]) for name in names}
        exact = {n: np.where(free[n], 0, _less(wrong[n], 4 * jumps[n])) for n in names}
        near = {name: _less(exact[name], 2 * bends[name]) for name in names}
        for name in names:
            if trial.truth[name].dtype.kind != "f":
                near[name] = np.where(bends[name] > 0, 0, near[name])
        any_kink = any(
            free[name].any() or _is_jump(trial, name, bends[name]).any() for name in names
        )
        moved = [{n: _like(trial, n, truth[n] + d[n]) for n in names} for d in (exact, near)]
        excused = Excused(moved[0], moved[1], any_kink)
        if index >= 2 and all(trial.excess(name, excused.near[name]) <= 1 for name in suspects):
            break
        # A real fault stays whatever is tried, and a large example is dear.
        remaining = sum(float(np.abs(near[name]).sum()) for name in suspects)
        stalled = stalled + 1 if left is not None and remaining > 0.98 * left else 0
        left = remaining
        if stalled >= ((24 if any_kink else 8) if small else (3 if any_kink else 0)):
            return excused
    if any((free[name] & _is_wrong(trial, name, wrong[name])).any() for name in sums.names):
        sums.require_equal(got, wrong, free)
        require_between_slopes(trial, trust_truth=True)
    return excused


def _like(trial: Expectation, name: str, array: Array) -> Array:
    truth = trial.truth[name]
    return np.asarray(array, np.float64 if truth.dtype.kind == "f" else truth.dtype)


def _less(difference: Array, slack: Array) -> Array:
    return np.asarray(difference - np.clip(difference, -slack, slack))


def _is_jump(trial: Expectation, name: str, change: Array) -> Array:
    return np.asarray(change > _JUMP * (np.abs(trial.truth[name] * 1.0) + trial.scale(name)))


def _is_wrong(trial: Expectation, name: str, difference: Array) -> Array:
    size = np.abs(trial.truth[name] * 1.0) + trial.scale(name)
    return np.asarray(np.abs(difference) > trial.allowed(name).worst * size)


def _at_kink(trial: Expectation, name: str, difference: Array, jumps: Array) -> Array:
    if trial.truth[name].dtype.kind != "f":
        return np.asarray(jumps > 0)
    free = _is_jump(trial, name, jumps)
    if name in trial.gradient_names:
        # Among many tied elements, sampling may never pick the one that the kernel picked.
        inputs = trial.values[trial.gradient_names[name]]
        wrong = _is_wrong(trial, name, difference)
        free = free | (wrong & np.isin(inputs, inputs[free & wrong]))
    return free


def _directions(trial: Expectation, wrong: Tensors) -> Iterator[dict[str, Array]]:
    """Tiny steps that break every tie: all up, towards the kernel's choice, then at random."""
    size = 2.0**-20 if trial.oracle.gradients.dtype == "fp64" else 2.0**-15
    rng = values.generator(trial.request.example.seed, "ties")
    floats = {name: array for name, array in trial.values.items() if array.dtype.kind == "f"}
    reach = {
        name: size
        * np.maximum(np.abs(np.nan_to_num(a, posinf=0, neginf=0)), 0.25, dtype=np.float64)
        for name, a in floats.items()
    }
    yield reach
    chosen = {
        trial.gradient_names[n]: np.sign(d) for n, d in wrong.items() if n in trial.gradient_names
    }
    if chosen:
        yield {
            name: reach[name] * sign * rng.uniform(0.5, 1, sign.shape)
            for name, sign in chosen.items()
        }
    while True:
        yield {name: step * rng.uniform(-1, 1, np.shape(step)) for name, step in reach.items()}


def _both_ways(trial: Expectation, steps: dict[str, Array]) -> list[Tensors]:
    return [trial.attempt(trial.moved(steps, sign)) or {} for sign in (1, -1)]


class _TiedSums:
    """However a gradient is shared among tied values, their shares add up to the same."""

    def __init__(self, trial: Expectation, names: Sequence[str]) -> None:
        self._trial, self.names = trial, names
        inputs = self._joined({n: trial.values[trial.gradient_names[n]] for n in names})
        self._levels, self._groups = np.unique(np.abs(inputs), return_inverse=True)
        self._signs = np.where(inputs < 0, -1.0, 1.0)
        self._wobble = np.zeros(len(self._levels))

    def _joined(self, tensors: Tensors) -> Array:
        return np.concatenate([np.zeros(0), *(np.ravel(tensors[name]) for name in self.names)])

    def _sum(self, flat: Array) -> Array:
        return np.bincount(self._groups, flat, len(self._levels))

    def observe(self, changes: Tensors) -> None:
        """A sum that moves sits on a kink of its own, as at ReLU's zero, and proves nothing."""
        if all(name in changes for name in self.names):
            moved = np.abs(self._sum(self._joined(changes) * self._signs))
            self._wobble = np.fmax(self._wobble, moved)

    def require_equal(self, got: Tensors, wrong: Tensors, free: Tensors) -> None:
        trial = self._trial
        rounding = {}
        for name in self.names:
            size = np.abs(got[name]) + np.abs(trial.truth[name])
            rounding[name] = trial.allowed(name).l2 * (size + trial.scale(name) * (size > 0))
        allowed = 4 * np.sqrt(self._sum(self._joined(rounding) ** 2))
        tied = self._sum(self._joined(free)) > 0
        error = np.abs(self._sum(self._joined(wrong) * self._signs))
        invalid = tied & (error > allowed + 4 * self._wobble) & (self._wobble <= allowed)
        if invalid.any():
            level = self._levels[np.argmax(error * invalid)]

            def blame(name: str) -> float:
                at_level = np.abs(trial.values[trial.gradient_names[name]]) == level
                return float(np.abs(wrong[name][at_level]).sum())

            name = max(self.names, key=blame)
            raise Fault(
                f"{name} is not a valid subgradient",
                f"the shares of the values tied at ±{level:.4g} do not add up to the gradient",
                tensor=name,
                evidence=lambda: (got[name], trial.truth[name]),
            )


def require_between_slopes(trial: Expectation, trust_truth: bool) -> None:
    """Where the sum of the outputs has one slope on each side, the gradient lies between them."""
    ones = Expectation(
        trial.case,
        trial.oracle,
        trial.values,
        replace(trial.request, ones=True),
        trial.precision,
        {},
    )
    samples: list[Tensors] = []
    for steps, _ in zip(_directions(ones, {}), range(8), strict=False):
        samples += [s for s in _both_ways(ones, steps) if s.keys() >= ones.gradient_names.keys()]
        changes = (
            _is_jump(ones, n, np.abs(s[n] - ones.truth[n]))
            for s in samples
            for n in ones.gradient_names
        )
        if len(samples) >= 4 and not any(change.any() for change in changes):
            return
    if not samples:
        return
    got = ones.tensors(trial.case.kernel.run(ones.values, ones.request))
    for name, source in ones.gradient_names.items():
        stack = np.stack([sample[name].reshape(-1) for sample in samples])
        low, high, ours = stack.min(axis=0), stack.max(axis=0), got[name].reshape(-1)
        slack = (
            2
            * max(trial.allowed(name).worst, _JUMP)
            * (np.abs(stack).max(axis=0) + ones.scale(name))
        )
        two_slopes = (np.minimum(stack - low, high - stack) <= slack).all(axis=0)
        outside = np.maximum(low - ours, ours - high) - slack
        suspect = two_slopes & (high - low > 2 * slack) & (outside > 0)
        if trust_truth:
            suspect &= np.abs(ours - ones.truth[name].reshape(-1)) > slack
        for index in np.flatnonzero(suspect)[:3]:
            reach = next(_directions(ones, {}))[source]
            alone = np.where(np.arange(ours.size) == index, np.ravel(reach), 0).reshape(
                np.shape(reach)
            )
            slopes = sorted(
                s[name].flat[index] for s in _both_ways(ones, {source: alone}) if name in s
            )
            if len(slopes) == 2 and np.allclose(slopes, [low[index], high[index]], 0, slack[index]):
                nearest = np.where(suspect, np.clip(ours, low, high), ours).reshape(got[name].shape)
                raise Fault(
                    f"{name} is not a valid subgradient",
                    f"at {ones.values[source].flat[index]:.4g} it is {ours[index]:.4g}, "
                    f"and the slopes on either side are {slopes[0]:.4g} and {slopes[1]:.4g}",
                    tensor=name,
                    evidence=lambda: (got[name], nearest),  # noqa: B023
                )
