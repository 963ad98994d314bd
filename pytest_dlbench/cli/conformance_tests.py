"""Tests of an external tool against the protocol. `dlbench conform` runs them."""

import math
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.sweep import protocol
from pytest_dlbench.sweep.rows import CPU, Job

JOBS = [
    Job("fc", "fcn5", (CPU,), 0, 64, 2, 256, 0.05),
    Job("cnn", "alexnet", (CPU,), 0, 64, 2, 256, 0.01),
    Job("cnn", "resnet", (CPU,), 0, 8, 2, 32, 0.01),
    Job("rnn", "lstm", (CPU,), 0, 8, 2, 32, 0.1),
]
DEVICES = {"cpu": (CPU,), "one_gpu": (0,), "two_gpus": (0, 1)}


@pytest.mark.parametrize("devices", DEVICES.values(), ids=list(DEVICES))
@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.network)
def test_a_run(
    pytestconfig: pytest.Config, tmp_path: Path, job: Job, devices: tuple[int, ...]
) -> None:
    (tool, gpus), log = pytestconfig.option.dl_conform, tmp_path / "output.log"
    if max(devices) >= gpus:
        pytest.skip(f"it needs --gpus {len(devices)}")
    try:
        said = tool.run(replace(job, devices=devices), log).reported
    except DlbenchError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    assert said is not None
    assert said.seconds is not None, "-t has to give the total time"
    assert said.seconds <= said.elapsed, "-t is longer than the tool ran"
    batches = job.epochs * math.ceil(job.epoch_size / job.batch / len(devices))
    assert said.seconds_per_batch * batches <= 1.1 * said.seconds, "-a is not a batch's seconds"
    numbers = [epoch.epoch for epoch in said.epochs]
    assert len(numbers) == job.epochs, "-I needs one entry for each epoch"
    assert numbers[0] in (0, 1), "epochs start at 0 or 1"
    assert all(b == a + 1 for a, b in pairwise(numbers)), "epochs are numbered in order"
    assert all(e.loss is not None and e.loss >= 0 for e in said.epochs), "every epoch has a loss"
    if job.kind != "rnn":  # Its accuracy may be a perplexity.
        assert all(0 <= (e.accuracy or 0) <= 100 for e in said.epochs), "that is no accuracy"


def test_an_unknown_network_gets_no_time(pytestconfig: pytest.Config, tmp_path: Path) -> None:
    (tool, _), log = pytestconfig.option.dl_conform, tmp_path / "output.log"
    status, _ = tool.start(replace(JOBS[0], network="no_such_network"), log)
    assert status is not None, "it did not end"
    with pytest.raises(ValueError, match=r"no line|in its line"):
        protocol.find(tool.output(log))
