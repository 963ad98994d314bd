"""Whole runs of a gate on the GPU. `experiments.gate --methods gpu` makes more of them."""

import sys

import pytest

from experiments import gate

RUNS = 4


@pytest.mark.dlbench(phases="forward")
@pytest.mark.usefixtures("dl_framework", "dl_device", "dl_precision", "dl_phase")
@pytest.mark.parametrize("run", range(RUNS))
def test_a_planted_wait_is_slower_and_unchanged_code_is_not(
    run, tmp_path, is_rehearsal, record_property, monkeypatch
):
    if is_rehearsal:
        if run:
            pytest.skip("a rehearsal has one run")
        monkeypatch.setenv("PYTEST_ADDOPTS", "--dl-size=quick --dl-max-time=0.01")
    found = gate.one_run("gpu", "quiet", sys.executable, tmp_path)
    record_property("gate", found)
    assert {"grown_wait", "grown_host"} <= set(found["slower"])
    assert "timer changed" in str(found["verdicts"]["grown_wait"])
    if not is_rehearsal:
        assert set(found["slower"]) == {name for name in found["verdicts"] if "grown" in name}
