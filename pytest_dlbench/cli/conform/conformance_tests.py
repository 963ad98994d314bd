"""Tests of an external tool against the protocol. `dlbench conform` runs them."""

from dataclasses import replace
from pathlib import Path

import pytest

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.legacy import protocol
from pytest_dlbench.legacy.rows import CPU, SweepJob

JOBS = [
    SweepJob("fc", "fcn5", (CPU,), 0, 64, 2, 256, 0.05),
    SweepJob("cnn", "alexnet", (CPU,), 0, 64, 2, 256, 0.01),
    SweepJob("cnn", "resnet", (CPU,), 0, 8, 2, 32, 0.01),
    SweepJob("rnn", "lstm", (CPU,), 0, 8, 2, 32, 0.1),
]
DEVICES = {"cpu": (CPU,), "one_gpu": (0,), "two_gpus": (0, 1)}


@pytest.mark.parametrize("devices", DEVICES.values(), ids=list(DEVICES))
@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.network)
def test_a_run(
    pytestconfig: pytest.Config, tmp_path: Path, job: SweepJob, devices: tuple[int, ...]
) -> None:
    tool = pytestconfig.option.dl_conform_tool
    if max(devices) >= pytestconfig.option.dl_conform_gpus:
        pytest.skip(f"it needs --gpus {len(devices)}")
    try:
        reported = tool.run(replace(job, devices=devices), tmp_path / "output.log").reported
    except DlbenchError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    # The run has refused what cannot be true. A tool that conforms also leaves nothing out.
    assert reported is not None
    assert reported.seconds is not None, "-t has to give the total time"
    numbers = [epoch.epoch for epoch in reported.epochs]
    whole = [list(range(first, first + job.epochs)) for first in (0, 1)]
    assert numbers in whole, "-I needs one entry for each epoch, numbered from 0 or 1"
    assert all(epoch.loss is not None for epoch in reported.epochs), "every epoch has a loss"


def test_an_unknown_network_gets_no_time(pytestconfig: pytest.Config, tmp_path: Path) -> None:
    tool = pytestconfig.option.dl_conform_tool
    log = tmp_path / "output.log"
    status, _ = tool.start(replace(JOBS[0], network="no_such_network"), log)
    assert status is not None, "it did not end"
    with pytest.raises(protocol.NoResultLine):
        protocol.find(tool.output(log))
