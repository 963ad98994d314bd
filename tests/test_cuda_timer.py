"""The logic of the CUDA timer, against a fake device. It proves nothing about a real one."""

import pytest
import torch

from pytest_dlbench.frameworks.torch import cuda


@pytest.fixture
def device(monkeypatch):
    class Device:
        host = main = side = 0.0

        def launch(self, stream, seconds):
            setattr(self, stream, max(getattr(self, stream), self.host) + seconds)

        def synchronize(self, _):
            self.host = max(self.host, self.main, self.side) + 20e-6

    class Event:
        def __init__(self, enable_timing): ...

        def record(self):
            self.at = max(fake.main, fake.host)

        def elapsed_time(self, end):
            return 1000 * (end.at - self.at)

    fake = Device()
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", fake.synchronize)
    monkeypatch.setattr(cuda, "perf_counter", lambda: fake.host)
    return fake


def test_earlier_work_and_the_wait_are_left_out(device):
    device.launch("side", 1.0)
    assert cuda.EventTimer("cuda0")(lambda: device.launch("main", 0.002)) == pytest.approx(0.002)


def test_work_on_a_side_stream_is_counted(device):
    seconds = cuda.EventTimer("cuda0")(lambda: device.launch("side", 0.002))
    assert seconds == pytest.approx(0.002, rel=0.02)
