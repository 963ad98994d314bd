"""Triton's autotuner under the check. The kernels are the catalogue's, and are interpreted."""

import pytest

from pytest_dlbench import CheckFailed, Dim, Input, check
from pytest_dlbench.checks import search, thresholds

# The interpreter of earlier releases cannot run an autotuner.
triton = pytest.importorskip("triton", minversion="3.3")
triton_ops = pytest.importorskip("experiments.catalogue.triton_ops")


def run_check(tuner, kind_of_fault="", with_reference=True):
    made = triton_ops.square_through(tuner, kind_of_fault)
    return check(made.fn, *made.args, reference=made.reference if with_reference else None)


@pytest.mark.parametrize("steps", [[1, 2], [2, 1]], ids=["loser", "winner"])
def test_a_failure_names_the_configuration(steps, monkeypatch):
    monkeypatch.setattr(search, "SHRINK_SECONDS", 0)
    with pytest.raises(CheckFailed, match="tunable_kernel with BLOCK=128, STEPS=2,"):
        run_check(triton_ops.autotuned(steps), "tail")


@pytest.mark.parametrize("with_reference", [True, False], ids=["reference", "alone"])
def test_only_the_timed_shape_is_tuned(with_reference):
    timings = iter([3.0, 1.0, 2.0])
    tuner = triton_ops.autotuned([1, 2, 4], do_bench=lambda call, quantiles: [next(timings)] * 3)
    run = triton.runtime.Autotuner.run
    record = run_check(tuner, with_reference=with_reference)
    assert "checked 3 of 3 configurations of tunable_kernel" in record.notes
    assert list(tuner.cache.values()) == [tuner.configs[1]]
    assert tuner.best_config is tuner.configs[1]
    assert triton.runtime.Autotuner.run is run


def test_a_configuration_that_is_ruled_out_is_no_fault():
    tuner = triton_ops.autotuned([1, 2, 8], do_bench=lambda call, quantiles: [1.0] * 3)
    launch = tuner.fn.run

    def with_little_memory(*args, **kwargs):
        if kwargs["STEPS"] == 2:
            raise triton.OutOfResources(2, 1, "shared memory")
        return launch(*args, **kwargs)

    tuner.fn.run = with_little_memory  # And a `static_assert` rules out eight steps.
    notes = run_check(tuner, "step").notes
    assert "checked 1 of 3 configurations of tunable_kernel, and the others were ruled out" in notes


def test_an_autotuner_that_only_one_layout_reaches_is_checked_there(monkeypatch):
    monkeypatch.setattr(search, "SHRINK_SECONDS", 0)
    made = triton_ops.square_through(triton_ops.autotuned([1, 2]), "step")

    def square(x):
        return x * x if x.is_contiguous() else made.fn(x.repeat(64))[-len(x) :] * 1

    with pytest.raises(CheckFailed, match="input 0 sliced, tunable_kernel with BLOCK=128"):
        check(square, Input(Dim("length", 64, min=4, multiple_of=4)), reference=made.reference)


@pytest.mark.parametrize("size", [Dim("length", 2048), 2048], ids=["Dim", "int"])
def test_configurations_are_checked_where_the_timed_shape_is_large(size, monkeypatch):
    monkeypatch.setattr(search, "SHRINK_SECONDS", 0)
    for name in ("ON_DEVICE", "IN_BLOCKS", "HOST_EXAMPLE"):
        monkeypatch.setattr(thresholds, name, 1024)
    right = triton_ops.square_through(triton_ops.autotuned([1, 2]), "")
    record = check(right.fn, Input(size), reference=right.reference)
    assert record.compared
    assert "checked 2 of 2 configurations of tunable_kernel" in record.notes
    wrong = triton_ops.square_through(triton_ops.autotuned([1, 2]), "step")
    with pytest.raises(CheckFailed, match="STEPS=2"):
        check(wrong.fn, Input(size), reference=wrong.reference)
