"""Plain ints: regimes and layouts in blocks that are repeated to fill the declared shape."""

import ctypes
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from experiments import scorecard
from experiments.catalogue import torch_combinations
from experiments.catalogue.parts import rms_norm
from pytest_dlbench import CheckFailed, Input, check
from pytest_dlbench.checks import examples, thresholds
from pytest_dlbench.checks.large import memory

ENTRIES = [(faulty, entry) for faulty, entry in scorecard.entries() if entry.framework == "torch"]
KINDS_OF_VALUES = ("strides", "ties", "overflow", "far values", "state", "overwriting")


@pytest.mark.parametrize("rows", [96, 97])
def test_a_few_calls_at_the_declared_shape_cover_every_regime(rows):
    shapes = []

    def kernel(x, w):
        shapes.append(x.shape)
        return rms_norm(x, w)

    passed = check(kernel, Input(rows, 256), Input(256), reference=rms_norm, seed=0)
    assert set(shapes) == {(rows, 256)}
    assert len(shapes) <= 11
    assert set(passed.regimes) >= {examples.TIES, examples.ZEROS, *examples.SCALES}
    assert {"input 0 transposed", "upstream gradient padded"} <= set(passed.layouts)


@pytest.mark.parametrize("rows", [96, 97])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_mean_over_repeats_needs_no_further_call(rows, precision):
    calls = []

    def loss(x, w, y):
        return F.cross_entropy(x @ w, y)

    def kernel(*args):
        calls.append(1)
        return loss(*args)

    inputs = (
        Input(rows, 64),
        Input(64, 10, low=-0.1, high=0.1),
        Input(rows, integers=10, ignore=-100),
    )
    check(kernel, *inputs, reference=loss, precision=precision, seed=0)
    assert len(calls) <= 11


def test_a_fault_in_a_block_is_reported_for_the_whole_example():
    with pytest.raises(CheckFailed, match="8 times larger") as failed:
        check(lambda x: x.clamp(max=9), Input(96, 256), reference=lambda x: x + 0, seed=0)
    assert failed.value.failure.shape == [96, 256]


@pytest.mark.parametrize("loss", [F.mse_loss, F.huber_loss])
def test_a_mean_whose_factor_underflows_fp16_only_at_full_size_passes(monkeypatch, loss):
    monkeypatch.setattr(thresholds, "PIECE_ON_CPU", 2**18)
    x = Input(3000, 1000)
    check(loss, x, x, reference=lambda a, b: loss(a, b), precision="fp16", seed=0)


def reads_unwritten_memory(x):
    return x.where(~torch.empty_like(x).isnan().all(), torch.nan)


def writes_past_its_result(x):
    result = x.clone(memory_format=torch.contiguous_format)
    if (
        result.untyped_storage().nbytes() > result.nbytes
        or not result.untyped_storage().resizable()
    ):
        ctypes.memset(result.data_ptr() + result.nbytes, 0, 4)
    return result


def returns_its_buffer(x, buffer=torch.zeros(96, 256)):  # noqa: B008
    return buffer.copy_(x)


@pytest.mark.parametrize(
    ("kernel", "claim"),
    [
        (reads_unwritten_memory, "uses memory that it never wrote"),
        (writes_past_its_result, "writes past the end of output"),
        (returns_its_buffer, "output was overwritten by the next call"),
    ],
)
def test_memory_is_guarded_with_plain_ints_too(kernel, claim):
    if "torch._dynamo" in sys.modules and not hasattr(
        TorchDispatchMode, "ignore_compile_internals"
    ):
        pytest.skip("once it may have compiled, older torch is not watched at the timed shape")
    with pytest.raises(CheckFailed, match=claim):
        check(kernel, Input(96, 256), reference=lambda x: x + 0, gradients=False)


def test_without_room_for_the_guards_copies_the_rest_is_checked(monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 0)
    passed = check(torch.sin, Input(96, 256), reference=lambda x: x.sin())
    assert passed.left_out == ["its memory was not guarded: the copies would not fit"]
    assert examples.ZEROS in passed.regimes


def test_one_refused_layout_leaves_the_others_and_the_regimes_to_be_tried():
    passed = check(lambda x: x.view(-1).sin().view(x.shape), Input(96, 256), reference=torch.sin)
    assert "input 0 transposed" in passed.refused
    assert examples.ZEROS in passed.regimes
    assert "upstream gradient transposed" in passed.layouts


def test_a_given_tensor_gets_its_layouts_from_blocks():
    def ignores_strides(x):
        return x.as_strided(x.shape, (x.shape[1], 1)) * 2

    with pytest.raises(CheckFailed, match="input 0 transposed"):
        check(ignores_strides, torch.randn(96, 256), reference=lambda x: 2 * x, gradients=False)


@pytest.mark.parametrize(
    "entry",
    [entry for faulty, entry in ENTRIES if faulty and entry.kind in KINDS_OF_VALUES],
    ids=lambda entry: entry.name,
)
def test_the_catalogues_faults_of_values_and_layouts_are_caught_with_plain_ints(entry):
    assert entry.with_plain_ints().failure(seed=0)


@pytest.mark.parametrize("check_it", [True, False])
def test_a_large_benchmark_holds_no_upstream_gradient_while_its_forward_pass_is_timed(
    project, check_it
):
    source = f"""
    def test_it(dlbench):
        dlbench(torch.sin, Input(96, 256), reference=lambda x: x.sin(), check={check_it})
    """
    project.run(source).assert_outcomes(passed=2)
    forward, _ = project.results.values()
    assert forward["timing"]["peak_memory"] < 2.5 * 96 * 256 * 4


def test_a_kernel_that_goes_stale_in_one_row_fails_after_timing(project):
    source = """
    @pytest.mark.dlbench(phases="forward")
    def test_it(dlbench):
        calls = []

        def kernel(x):
            calls.append(1)
            result = x.sin()
            if len(calls) > 20:
                result[40] = 0
            return result

        dlbench(kernel, Input(96, 256), reference=torch.sin)
    """
    project.run(source).stdout.fnmatch_lines(
        ["*output is wrong*after timing*", "Worst element [[]40, *"]
    )


@pytest.mark.parametrize(
    "name", ["bias_skipped_with_a_frozen_weight", "probability_rounded_before_the_subtraction"]
)
def test_frozen_inputs_and_confident_logits_reach_plain_ints(name):
    fault, twin = (
        next(entry for entry in entries if name in entry.name).with_plain_ints()
        for entries in (torch_combinations.fault, torch_combinations.correct)
    )
    assert "gradient of input" in fault.failure(seed=0)
    assert twin.failure(seed=0) is None
