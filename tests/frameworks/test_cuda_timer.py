"""The logic of the CUDA timers, against a fake device. It proves nothing about a real one."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from pytest_dlbench.frameworks.torch import cuda
from pytest_dlbench.settings import TimingSettings
from pytest_dlbench.timing import Engine, Workload

LAUNCH, KERNEL = 8e-6, 2e-6


class Stream:
    def __init__(self):
        self.free_at = 0.0

    def wait_event(self, event):
        self.free_at = max(self.free_at, event.at)

    def wait_stream(self, other):
        self.free_at = max(self.free_at, other.free_at)


class Device:
    """The host takes 8 µs to launch anything. A kernel takes twice as long on a cold cache."""

    def __init__(self):
        self.idle_wait = 5e-6
        self.host, self.main, self.side, self.cold = 0.0, Stream(), Stream(), False

    def launch(self, seconds, stream=None):
        stream = stream or self.main
        self.host += LAUNCH
        stream.free_at = max(stream.free_at, self.host) + seconds

    def kernel(self):
        self.launch(KERNEL * (2 if self.cold else 1))
        self.cold = False

    def erase(self):
        self.launch(40e-6)
        self.cold = True

    def synchronize(self, _=None):
        self.host = max(self.host, self.main.free_at, self.side.free_at) + self.idle_wait


@pytest.fixture
def device(monkeypatch):
    fake = Device()

    class Event:
        def __init__(self, enable_timing): ...

        def record(self):
            self.at = max(fake.main.free_at, fake.host)

        def query(self):
            return self.at <= fake.host

        def synchronize(self):
            fake.host = max(fake.host, self.at)

        def elapsed_time(self, end):
            return 1000 * (end.at - self.at)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", fake.synchronize)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: fake.main)
    monkeypatch.setattr(torch.cuda, "set_stream", lambda _: None)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: fake.launch(cycles / 1.5e9))
    monkeypatch.setattr(cuda, "_eraser", lambda _: fake.erase)
    monkeypatch.setattr(cuda, "perf_counter", lambda: fake.host)
    cuda._cycles_per_second.cache_clear()
    yield fake
    cuda._cycles_per_second.cache_clear()


def settled(run, cache="warm"):
    timer = cuda.KernelTimer("cuda0", cache)
    return [timer(run) for _ in range(13)][-1], timer.name


def test_earlier_work_and_the_wait_are_left_out(device):
    device.launch(1.0, device.side)
    assert cuda.EventTimer("cuda0")(lambda: device.launch(0.002)) == pytest.approx(0.002 + LAUNCH)


def test_a_models_work_on_a_side_stream_is_counted(device):
    seconds = cuda.EventTimer("cuda0")(lambda: device.launch(0.002, device.side))
    assert seconds == pytest.approx(0.002, rel=0.02)


@pytest.mark.parametrize("calls", [1, 500])
def test_launches_stay_out_of_short_kernels(device, calls):
    seconds, name = settled(lambda: [device.kernel() for _ in range(calls)])
    assert (seconds, name) == (pytest.approx(calls * KERNEL), "CUDA events, launches hidden")


def test_the_cache_is_flushed_off_the_clock(device):
    assert settled(device.kernel, "cold")[0] == pytest.approx(2 * KERNEL)


def test_a_short_kernel_on_a_side_stream_cannot_hide_behind_the_hold(device):
    def run():
        torch.cuda.set_stream(device.side)
        device.launch(10e-6, device.side)
        torch.cuda.set_stream(device.main)

    assert settled(run)[0] == pytest.approx(10e-6)


def test_work_on_a_stream_that_torch_never_names_falls_to_the_wall_clock(device):
    seconds, name = settled(lambda: device.launch(150e-6, device.side))
    assert (150e-6 < seconds < 170e-6, name[:10]) == (True, "wall clock")


def test_code_that_waits_for_the_device_is_not_charged_for_the_hold(device):
    seconds, name = settled(lambda: (device.kernel(), device.synchronize()))
    assert (seconds < 20e-6, name) == (True, "CUDA events")


def test_a_slow_wait_for_an_idle_device_is_not_taken_for_unseen_work(device):
    device.idle_wait = 60e-6
    assert settled(device.kernel) == (pytest.approx(KERNEL), "CUDA events, launches hidden")


@pytest.mark.parametrize(("waits", "is_disturbed"), [(False, False), (True, True)])
def test_a_host_that_waits_for_a_core_disturbs_only_what_it_can_delay(device, waits, is_disturbed):
    def run():
        device.kernel()
        if waits:
            device.synchronize()

    timer = cuda.KernelTimer("cuda0", "warm")
    for _ in range(12):
        timer(run)
    crowded = SimpleNamespace(waited=lambda: 1e-4, contended=lambda: True)
    settings = TimingSettings(max_time=0.01)
    engine = Engine(timer, settings, clock=lambda: device.host, watch=lambda: crowded)
    [measurement] = engine.measure([Workload(lambda _: nullcontext(run), max_calls=1)])
    assert measurement.disturbed is is_disturbed


def test_a_new_stream_in_every_call_cannot_hide_behind_the_hold(device):
    def run():
        device.side = Stream()
        torch.cuda.set_stream(device.side)
        device.launch(100e-6, device.side)
        torch.cuda.set_stream(device.main)

    assert settled(run) == (pytest.approx(100e-6), "CUDA events, launches hidden")
