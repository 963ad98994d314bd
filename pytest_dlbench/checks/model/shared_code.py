"""Finds the parts of a model whose code its reference runs too, and so cannot vouch for.

Classes do not tell: one class may hold a fused and a plain path, and two may call one kernel. So
both are run once, and the calls that each makes are noted.
"""

import gc
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

from pytest_dlbench.adapter import Part, SupportsNarrowParts, supports
from pytest_dlbench.checks.faults import Fault
from pytest_dlbench.checks.implementation import Implementation
from pytest_dlbench.checks.model.narrow import OUTSIDE, PartTracker
from pytest_dlbench.checks.model.passes import Passes
from pytest_dlbench.checks.request import Request, Values
from pytest_dlbench.errors import CannotRun

# These run around the code under test, and differently from call to call.
_BYSTANDERS = frozenset({"pytest_dlbench", *sys.stdlib_module_names})


@dataclass
class _Calls:
    """What one part's own code called, in each pass. It is empty for a framework's own layer."""

    forward: set[Hashable] = field(default_factory=set)
    backward: set[Hashable] = field(default_factory=set)

    @property
    def in_both(self) -> set[Hashable]:
        return self.forward | self.backward


@dataclass(frozen=True)
class SharedCode:
    """What a reference has in common with a model. By default that is nothing.

    Attributes:
        shared: The parts with code of the user's that the reference runs too.
        different: The parts that it computes in another way, and whose gradients it defines.
        is_copy: It runs every part's code.
        shares_backward: It runs a backward pass of the user's that the model runs.
        has_own_code: Some of the `different` parts have code of the user's.
    """

    shared: tuple[Part, ...] = ()
    different: tuple[Part, ...] = ()
    is_copy: bool = False
    shares_backward: bool = False
    has_own_code: bool = False

    @property
    def needs_differences(self) -> bool:
        """Whether some gradients are vouched for by nothing but finite differences."""
        return self.is_copy or bool(self.shared)

    @property
    def notes(self) -> list[str]:
        if self.is_copy:
            return ["the reference runs the same code, so it counts as none"]
        kinds = ", ".join(dict.fromkeys(part.kind for part in self.shared))
        return (
            [f"the reference does not vouch for the code that it shares: {kinds}"] if kinds else []
        )


def find_shared_code(
    passes: Passes, reference: Implementation, given: Values, request: Request
) -> SharedCode:
    """Nothing is shared unless the model has parts, and both run on these values."""
    if not (passes.case.parts and supports(passes.case.adapter, SupportsNarrowParts)):
        return SharedCode()
    ours = _calls_by_part(passes, passes.as_timed, given, request)
    theirs = _calls_by_part(
        passes, replace(reference, dtype=passes.as_timed.dtype, widens_on_use=False), given, request
    )
    theirs = theirs or _calls_by_part(passes, reference, given, request)
    return _in_common(ours, theirs) if ours and theirs else SharedCode()


def _in_common(ours: Mapping[Part, _Calls], theirs: Mapping[Part, _Calls]) -> SharedCode:
    their_calls = set().union(*(calls.in_both for calls in theirs.values()))
    their_kinds = {part.kind for part in theirs}

    def is_same(part: Part) -> bool:
        calls = ours[part].in_both
        return calls <= their_calls if calls else part.kind in their_kinds

    # A checkpoint runs forward code in the backward pass.
    forward = set().union(*(calls.forward for calls in ours.values()))
    same_backward = {part for part in ours if (ours[part].backward - forward) & their_calls}
    same = same_backward | set(filter(is_same, ours))
    different = tuple(part for part in ours if part not in same)
    return SharedCode(
        shared=tuple(part for part in ours if part in same and ours[part].in_both),
        different=different,
        is_copy=all(map(is_same, ours)),
        shares_backward=bool(same_backward),
        has_own_code=any(ours[part].in_both for part in different),
    )


def _calls_by_part(
    passes: Passes, model: Implementation, given: Values, request: Request
) -> dict[Part, _Calls]:
    """For each part that runs. It is empty if the model raises."""
    tracker = PartTracker(passes.case, {})
    libraries = _BYSTANDERS | {"numpy", model.adapter.name, *model.adapter.other_packages}
    found: dict[Part, _Calls] = defaultdict(_Calls)

    def note(frame: FrameType, event: str, function: Any) -> None:
        if event not in ("call", "c_call"):
            return
        calls = found[tracker.running]
        made = calls.backward if tracker.has_returned else calls.forward
        if _package(frame) not in libraries:
            made.add(frame.f_code if event == "call" else (frame.f_code, function.__qualname__))
        elif event == "call" and _package(frame) not in _BYSTANDERS:
            caller = frame.f_back
            if caller and _package(caller) not in libraries:
                made.add((caller.f_code, frame.f_code))

    try:
        with _profiling(note):
            passes.run_narrowed(model, given, request, tracker)
    except (Fault, CannotRun):
        return {}
    return {OUTSIDE: _Calls(), **found}


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


@contextmanager
def _profiling(note: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    """With no garbage collection, which would run the code of unrelated objects."""
    before: Any = sys.getprofile()
    was_collecting = gc.isenabled()
    gc.disable()
    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(before if callable(before) else None)
        if hasattr(before, "enable"):  # cProfile installs itself from C.
            before.enable()
        if was_collecting:
            gc.enable()
