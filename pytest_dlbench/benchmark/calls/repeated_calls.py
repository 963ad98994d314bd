"""Timing repeats one call. This makes sure that a repeat costs what a call costs in use."""

import math
from collections.abc import Callable
from functools import partial

from pytest_dlbench.adapter import FLOATS
from pytest_dlbench.benchmark.calls import state
from pytest_dlbench.benchmark.calls.unseen import UnseenArguments
from pytest_dlbench.benchmark.calls.workloads import Timed
from pytest_dlbench.checks import summary
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.timing import KnownBehaviour, Workload, is_quicker_when_seen, read_and_growing

_NEXT_STEP = "Pass that state as an argument, so that each call starts from it."
_MOST_NAMED = 3
_LONGEST_REASON = 120


class RepeatedCalls:
    """Watches over the timing of one callable. Create it just before.

    `caches_values` is None if that could not be found out, and `reason` then says why.
    """

    def __init__(self, timed: Timed, label: str, known: KnownBehaviour | None = None) -> None:
        self._timed = timed
        self._case = timed.case
        self._label = label
        self._unseen: UnseenArguments | None = None
        self._timer = self._case.adapter.timer(self._case.cell.device)
        self._sizes = state.sizes(self._case)
        self.reason = "it has no tensor argument to give other values"
        self.caches_values: bool | None = None
        if known and known.caches_values is False:
            self.caches_values = False
        elif self._has_tensors:
            self.caches_values = self._avoid_cache()

    def workload(self) -> Workload:
        """The calls to time: on new values each, if the code remembers its answers."""
        return self._timed.workload(self._unseen)

    @property
    def workspace_memory(self) -> int:
        """What it already held when timing began, so the peak of a call does not show it."""
        variables = {name for name, _ in self._case.kernel.variables}
        return sum(size.nbytes for name, size in self._sizes.items() if name not in variables)

    @property
    def _has_tensors(self) -> bool:
        return bool(self._timed.staged.tensors or self._timed.staged.upstream)

    def _avoid_cache(self) -> bool | None:
        """If it is quicker on values that it has seen, have it timed on new ones."""
        try:
            return self._try_unseen(new_values=True)
        except Exception as error:
            self.reason = f"it raised on other values ({summary(error)[:_LONGEST_REASON]})"
        # A given tensor may have to be a distribution or a rotation, which nothing declares.
        return self._try_unseen(new_values=False) or None

    def _try_unseen(self, new_values: bool) -> bool:
        timed = self._timed
        case = self._case
        tensors = (*timed.staged.tensors.values(), *timed.staged.upstream.values())
        infos = [case.adapter.describe(tensor) for tensor in tensors]
        # A lookup at new indices fetches as many bytes as it returns.
        size = sum(info.nbytes for info in infos) + timed.output_bytes
        integers = sum(math.prod(info.shape) for info in infos if info.dtype not in FLOATS)
        for new_tensors in (False, True):
            unseen = UnseenArguments(case, timed.staged, new_tensors, new_values)
            workloads = timed.workload(), timed.workload(unseen)
            if is_quicker_when_seen(*workloads, self._timer, size, integers):
                self._unseen = UnseenArguments(
                    case, timed.staged, new_tensors, new_values, every_row=True
                )
                return True
        return False

    def require_steady_state(self, rise_with_use: Callable[[], float | None]) -> None:
        """After timing. `rise_with_use` tells how many times slower its calls have made it."""
        if tensors := self._growing_tensors():
            raise DlbenchError(
                f"The state of {self._label} grows with every call, so no two do the same work. "
                f"In one call, {_listed(tensors)}.\n{_NEXT_STEP}"
            )
        find = partial(state.histories, self._case, self._sizes)
        # On the same values each time, since a cache of values grows on new ones.
        call = partial(self._call, self._timed.workload())
        if names := read_and_growing(find, call):
            grown = state.growth(self._sizes, state.sizes(self._case))
            cause = _listed([one for one in grown if one.name in names]) or f"{names[0]} grew"
            raise DlbenchError(
                f"The state of {self._label} grows with every call, and each call reads the older "
                f"entries. While it was watched, {cause}.\n{_NEXT_STEP}"
            )
        if rise := rise_with_use():
            grown = state.growth(self._sizes, state.sizes(self._case))
            cause = _listed(grown) or "something that dlbench cannot see must have grown"
            raise DlbenchError(
                f"Each call of {self._label} is slower than the last, and it now takes "
                f"{rise:.2f}× the time. While it was timed, {cause}.\n{_NEXT_STEP}"
            )

    def _call(self, workload: Workload) -> None:
        with workload.batch(1) as run:
            self._timer(run)

    def _growing_tensors(self) -> list[state.Growth]:
        """Those that grow in each of two more calls. A workspace has stopped by now.

        A log gains one number a call.
        """
        now = state.sizes(self._case)
        names = {
            name
            for name, size in now.items()
            if size.unit is state.Unit.ELEMENTS and size != self._sizes.get(name)
        }
        grown: list[state.Growth] = []
        for _ in range(2):
            if not names:
                return []
            self._call(self.workload())
            last, now = now, state.sizes(self._case)
            grown = [
                one
                for one in state.growth(last, now)
                if one.name in names and one.after.amount > one.before.amount + 1
            ]
            names = {one.name for one in grown}
        return grown


def _listed(grown: list[state.Growth]) -> str:
    text = ", ".join(map(str, grown[:_MOST_NAMED]))
    if len(grown) > _MOST_NAMED:
        text += f" and {len(grown) - _MOST_NAMED} more grew"
    return text
