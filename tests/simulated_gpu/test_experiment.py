"""Every part of `experiments.gpu`, without a GPU. Three are a layer suite, a gate and a contest."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest

from experiments.gpu import bare_checkout
from experiments.gpu.parts import PARTS

NEEDS = {"jax": "jax", "triton": "triton"}


def experiment(*arguments, python=sys.executable, **options):
    command = [python, "-m", "experiments.gpu", *arguments]
    return subprocess.run(
        command, cwd=bare_checkout.ROOT, capture_output=True, text=True, **options
    )


def read(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.fixture(autouse=True)
def _as_from_a_shell(monkeypatch):
    pytest.importorskip("tomllib")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)


@pytest.mark.parametrize("part", PARTS)
def test_a_part_passes_in_rehearsal(part, tmp_path):
    if part in NEEDS and not find_spec(NEEDS[part]):
        pytest.skip(f"it needs {NEEDS[part]}")
    done = experiment(part, "--rehearse", f"--out={tmp_path / 'out'}")
    assert done.returncode == 0, done.stdout + done.stderr
    *tests, ending = read(tmp_path / "out")
    assert "passed" in {test["outcome"] for test in tests}
    assert (ending["outcome"], ending["rehearsal"]) == ("passed", True)


def test_a_part_that_is_out_of_time_fails_and_the_next_one_starts(tmp_path):
    done = experiment("timers", "large", "--rehearse", "--seconds=0", f"--out={tmp_path / 'out'}")
    assert done.returncode == 1
    assert [finding["outcome"] for finding in read(tmp_path / "out")] == ["out of time"] * 2


def test_a_checkout_that_is_not_installed_gets_its_entry_points(tmp_path, monkeypatch):
    from importlib.metadata import distributions

    monkeypatch.setattr(bare_checkout, "distributions", lambda **_: [])
    bare_checkout.environment(tmp_path, [])
    [found] = distributions(path=[str(tmp_path)])
    assert {"dlbench", "torch", "jax"} <= found.entry_points.names
    assert "msgspec" in bare_checkout.missing_packages(tmp_path)


def test_a_kernels_time_leaves_out_the_eraser_and_the_host():
    from experiments.gpu.timers import kernel_time

    events = [
        {"cat": "kernel", "name": "vectorized_elementwise_kernel<FillFunctor>", "dur": 40},
        {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "dur": 5},
        *[{"cat": "kernel", "name": "sin_kernel", "dur": 3}] * 4,
    ]
    assert (kernel_time(events, calls=2), kernel_time(events[:2], calls=2)) == (6, None)
