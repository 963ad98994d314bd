"""torch's profiler, for a slower test that explains itself.

`torch.profiler` would import the compiler, which takes seconds, so this uses the layer below it.
"""

import gzip
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from pytest_dlbench.frameworks.torch import operator_runs
from pytest_dlbench.profiling import Batch, Profile

_LONGEST_REASON = 120


class TorchProfiler:
    """Profiles batches of calls, and reports what the compiler has done since it was made."""

    def __init__(self, device: str) -> None:
        self._on_gpu = device != "cpu"
        # Holding them keeps their ids from being used again.
        self._earlier_breaks = {id(one): one for one in _graph_breaks()}
        self._earlier_failures = _guard_failures()

    def profile(self, batch: Batch, trace: Path | None) -> Profile:
        profiler: Any = torch.autograd.profiler
        recording = profiler.profile(
            record_shapes=True,
            profile_memory=True,
            use_kineto=True,
            use_device="cuda" if self._on_gpu else None,
        )
        # Setting up is recorded too, since it holds the forward pass of a backward one.
        with recording, batch as run:
            frames_before = _frames_compiled()
            with profiler.record_function(operator_runs.CALLS):
                run()
            compilations = _frames_compiled() - frames_before
        events = operator_runs.EventReader(recording.kineto_results, self._on_gpu)
        return Profile(
            operators=events.runs,
            graphs=events.graphs,
            compilations=compilations,
            graph_breaks=[
                _break_in_words(one)
                for one in _graph_breaks()
                if id(one) not in self._earlier_breaks
            ],
            recompilations=[
                _failure_in_words(code, guard)
                for (code, variant), guard in _guard_failures().items()
                if (code, variant) not in self._earlier_failures
            ],
            trace=_save(recording.kineto_results, trace) if trace else None,
        )


@contextmanager
def profiler(device: str) -> Iterator[TorchProfiler]:
    yield TorchProfiler(device)


def layer_names(value: Any) -> dict[int, str] | None:
    if not isinstance(value, torch.nn.Module):
        return None
    return {
        id(layer): f"{name} ({type(layer).__name__})" if name else type(layer).__name__
        for name, layer in value.named_modules()
    }


def _compiler_records() -> Any:
    """None if nothing has imported the compiler."""
    return sys.modules.get("torch._dynamo.utils")


def _frames_compiled() -> int:
    records = _compiler_records()
    return int(records.counters["frames"]["total"]) if records else 0


def _graph_breaks() -> list[Any]:
    records = _compiler_records()
    return list(records.graph_break_reasons) if records else []


def _guard_failures() -> dict[tuple[CodeType, str], str]:
    """For each compiled variant of a function that a call did not fit, the guard that failed."""
    records = _compiler_records()
    found: dict[tuple[CodeType, str], str] = {}
    for code, failures in records.guard_failures.items() if records else ():
        for failure in failures:
            # It begins with the number of the variant, as in "0/3: ".
            variant, _, guard = str(failure).partition(": ")
            found.setdefault((code, variant), guard)
    return found


def _break_in_words(found: Any) -> str:
    reason = _first_line(found.reason)
    if not found.user_stack:
        return reason
    frame = found.user_stack[-1]
    return f"{reason}, at {frame.filename}:{frame.lineno}"


def _failure_in_words(code: CodeType, guard: str) -> str:
    guard = _first_line(guard.partition("  #")[0])
    return f"{code.co_name} at {code.co_filename}:{code.co_firstlineno} failed the guard {guard}"


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0].rstrip(". ")[:_LONGEST_REASON]


def _save(results: Any, path: Path) -> Path:
    """Compressed, which viewers open as it is, and which no reader takes for a run's file."""
    plain, packed = path.with_name(f"{path.name}.tmp"), path.with_name(f"{path.name}.json.gz")
    results.save(str(plain))
    packed.write_bytes(gzip.compress(plain.read_bytes(), compresslevel=1))
    plain.unlink()
    return packed
