"""Ways to time a short kernel on a cold cache, and the kernel's own time by CUPTI.

CUPTI stays attached once it has been used, so its tests come last. Times are in microseconds.
"""

import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.profiler import profile

from pytest_dlbench import Input, frameworks
from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.benchmark.run import run
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subjects.call import CallSubject
from pytest_dlbench.frameworks.torch import cuda
from pytest_dlbench.settings import Cell, TimingSettings

WITHIN = 0.03
SHORTEST_HELD_TO_TARGET = 10.0
CALLS = 50
_side_streams = {}


def on_a_side_stream(x):
    if x.device not in _side_streams:
        _side_streams[x.device] = torch.cuda.Stream()
    side, main = _side_streams[x.device], torch.cuda.current_stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        y = x.sin()
    main.wait_stream(side)
    return y


# A function, and the side of its square inputs. The sines take about 2 to 200 µs on a recent card.
KERNELS = {
    **{f"sin_{side}": (torch.sin, 1, side) for side in (256, 1024, 2048, 4096, 8192)},
    "matmul_512": (torch.matmul, 2, 512),
    "matmul_4096": (torch.matmul, 2, 4096),
    "side_stream": (on_a_side_stream, 1, 4096),
}
# By kernel and method, the time in each of several runs.
_runs: dict[str, dict[str, list[float]]] = {}

pytestmark = [
    pytest.mark.dlbench(phases="forward"),
    pytest.mark.usefixtures("dl_framework", "dl_precision", "dl_phase"),
]


class Kernel:
    def __init__(self, name, device, is_rehearsal):
        self.name = name
        self._fn, count, side = KERNELS[name]
        side = 8 if is_rehearsal else side
        self._shapes = [(side, side)] * count
        self._device = str(device)
        self._settings = TimingSettings(max_time=0.002 if is_rehearsal else 0.5)
        self._calls = 2 if is_rehearsal else CALLS
        inputs = [torch.randn(shape, device=device.native) for shape in self._shapes]
        self.call = partial(self._fn, *inputs)
        self.erase = cuda._eraser(device.native)
        self.call()

    def by_dlbench(self):
        """As a test gets it: two events around one call, on a stream that is held."""
        cell = Cell("torch", self._device, "fp32", "forward")
        settings = BenchmarkSettings(frameworks.load("torch"), cell, ["forward"], 0, self._settings)
        call = Call(self._fn, [Input(*shape) for shape in self._shapes], check=False)
        return 1e6 * run(CallSubject(call), settings).timing.median.value

    def less_an_empty_pair(self):
        return self._by_events(self.call, "cold") - self._by_events(lambda: None, "cold")

    def in_a_cold_graph(self):
        """A graph that erases the cache before each call, less one that only erases it."""

        def erase_and(call):
            for _ in range(self._calls):
                self.erase()
                call()

        graphs = (cuda._captured(partial(erase_and, call)) for call in (self.call, lambda: None))
        both, erasing = (self._by_events(replay, "warm", samples=5) for replay in graphs)
        return (both - erasing) / self._calls

    def by_do_bench(self):
        from triton.testing import do_bench

        return 1e3 * do_bench(self.call, return_mode="median")

    def by_cupti(self, trace: Path):
        """None if the profiler saw no kernel."""
        with profile() as recording:
            for _ in range(self._calls):
                self.erase()
                self.call()
            torch.cuda.synchronize()
        recording.export_chrome_trace(str(trace))
        return kernel_time(json.loads(trace.read_text())["traceEvents"], self._calls)

    def _by_events(self, call, cache, samples=None):
        timer = cuda.KernelTimer(self._device, cache)
        while not timer.is_ready:
            timer(call)
        return 1e6 * statistics.median(timer(call) for _ in range(samples or self._calls))


def kernel_time(events, calls):
    """Of one call, without the kernel that erases the cache."""
    kernels = [one for one in events if one.get("cat") == "kernel"]
    own = [one["dur"] for one in kernels if "FillFunctor" not in one["name"]]
    return sum(own) / calls if own else None


def spread(times):
    return (max(times) - min(times)) / abs(statistics.median(times))


def launch_time(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(CALLS):
        call()
    return 1e6 * (time.perf_counter() - began) / CALLS


@pytest.fixture(params=KERNELS)
def kernel(request, dl_device, is_rehearsal):
    if is_rehearsal and request.param not in ("matmul_512", "side_stream"):
        pytest.skip("a rehearsal has one size")
    with torch.no_grad():
        yield Kernel(request.param, dl_device, is_rehearsal)


def test_methods(kernel, is_rehearsal, record_property):
    methods = {
        "dlbench": kernel.by_dlbench,
        "less an empty pair": kernel.less_an_empty_pair,
        "cold graph": kernel.in_a_cold_graph,
    }
    if not is_rehearsal:
        methods["do_bench"] = kernel.by_do_bench
    runs = _runs[kernel.name] = {name: [] for name in methods}
    for _ in range(1 if is_rehearsal else 5):
        for name, method in methods.items():
            runs[name].append(method())
    for name, times in runs.items():
        record_property(name, {"median": statistics.median(times), "spread": spread(times)})
    assert min(runs["dlbench"]) > 0
    if not is_rehearsal:
        assert spread(runs["dlbench"]) <= spread(runs["do_bench"])


def test_what_a_profile_adds_to_later_launches(dl_device, tmp_path, record_property):
    kernel = Kernel("sin_256", dl_device, is_rehearsal=True)
    before = min(launch_time(kernel.call) for _ in range(5))
    kernel.by_cupti(tmp_path / "trace.json")
    after = min(launch_time(kernel.call) for _ in range(5))
    record_property("launch", {"before": before, "after": after})
    assert min(before, after) > 0


def test_against_cupti(kernel, is_rehearsal, tmp_path, record_property):
    truth = kernel.by_cupti(tmp_path / "trace.json")
    record_property("CUPTI", truth)
    if is_rehearsal:
        pytest.skip("CUPTI needs a GPU")
    errors = {name: statistics.median(own) / truth - 1 for name, own in _runs[kernel.name].items()}
    record_property("errors", errors)
    assert abs(errors["dlbench"]) <= WITHIN or truth < SHORTEST_HELD_TO_TARGET
