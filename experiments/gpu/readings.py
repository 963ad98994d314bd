"""What NVML says of a busy card, held against what has to be true of any card."""

import subprocess
import sys

import pytest
import torch

from pytest_dlbench import Input


@pytest.mark.dlbench(phases="forward")
def test_readings(dlbench, dl_size, is_rehearsal):
    side = dl_size.pick(8, 4096)
    timing = dlbench(torch.matmul, Input(side, side), Input(side, side)).timing
    card = timing.telemetry
    if is_rehearsal:
        assert "energy" in timing.missing
        return
    assert (card.missing, timing.missing.get("energy")) == ({}, None)
    assert (card.other_processes, card.utilization > 0.3) == (0, True)
    assert 0.2 * card.power_limit < timing.energy / timing.median.value < 1.2 * card.power_limit


def test_the_doctor(is_rehearsal, record_property):
    command = [sys.executable, "-m", "pytest_dlbench", "doctor"]
    if is_rehearsal:
        command.append("--help")
    doctor = subprocess.run(command, capture_output=True, text=True)
    record_property("doctor", doctor.stdout)
    assert doctor.returncode == 0
