"""A machine with no NVIDIA driver."""

import pytest

from pytest_dlbench.devices import driver

SUITE = """
@pytest.mark.dlbench(phases="forward")
def test_it(dlbench):
    dlbench(torch.sin, X, check=False)
"""


def test_with_no_driver_asking_for_a_gpu_says_why(project, monkeypatch):
    monkeypatch.setattr(driver, "_uuids", lambda: "no NVIDIA driver is installed")
    outcome = project.run(SUITE, "--dl-device=cuda")
    assert outcome.ret == pytest.ExitCode.USAGE_ERROR
    outcome.stderr.fnmatch_lines(["*sees no cuda0*The cause: no NVIDIA driver is installed*"])
    project.run(None, "--dl-energy").stderr.fnmatch_lines(["*--dl-energy needs a test on a GPU*"])
