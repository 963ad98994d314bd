"""The timed shape on the device, against a reference that runs in slices."""

from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from experiments.catalogue.parts import custom, rms_norm, rms_norm_gradients
from pytest_dlbench import CheckFailed, Dim, Input, Offsets, check, frameworks
from pytest_dlbench.checks.large import comparison, memory
from pytest_dlbench.checks.large.slicing import SeparableAxis, Slicing

ROWS, WIDTH = Dim("rows", 96), Dim("width", 256)
X = Input(ROWS, WIDTH)


def failure(*args, **options):
    with pytest.raises(CheckFailed) as failed:
        check(*args, seed=0, **options)
    return failed.value.failure


def wrong_at_the_timed_shape(change):
    def backward(g, x, w):
        dx, dw = rms_norm_gradients(g, x, w)
        if x.shape == (96, 256):
            change(dx, dw)
        return dx, dw

    return custom(rms_norm, backward)


@pytest.fixture
def no_room_on_the_host(monkeypatch):
    monkeypatch.setattr(memory, "_SURELY_FITS", 2**12)
    monkeypatch.setattr(memory, "available_memory", lambda: 0)


def test_the_reference_never_sees_the_whole_in_float64_and_the_result_says_so():
    seen = []

    def reference(x, w):
        seen.append((*x.shape, x.dtype))
        return rms_norm(x, w)

    passed = check(rms_norm, X, Input(WIDTH), reference=reference, seed=0)
    assert (96, 256, torch.float64) not in seen
    assert passed.compared == [
        "backward at rows=96, width=256: every element, with reference in fp64, "
        "run in 32 slices along rows"
    ]


def test_no_large_tensor_goes_to_the_host(monkeypatch):
    adapter = frameworks.load("torch")
    to_numpy = adapter.to_numpy
    counts = []

    def counting(tensor):
        counts.append(tensor.numel())
        return to_numpy(tensor)

    monkeypatch.setattr(type(adapter), "to_numpy", staticmethod(counting))
    check(torch.sin, Input(Dim("rows", 2048), WIDTH), reference=lambda x: x.sin(), seed=0)
    assert max(counts) <= 2**16


@pytest.mark.parametrize("row", [0, 41, 95])
@pytest.mark.parametrize("with_reference", [True, False])
def test_one_wrong_element_is_found_and_named_by_its_place_in_the_whole(row, with_reference):
    kernel = wrong_at_the_timed_shape(lambda dx, dw: dx[row, 7].add_(0.01))
    found = failure(kernel, X, Input(WIDTH), reference=rms_norm if with_reference else None)
    assert (found.worst_index, found.shape) == ([row, 7], [96, 256])
    assert found.sizes == {"rows": 96, "width": 256}
    assert found == failure(kernel, X, Input(WIDTH), reference=rms_norm if with_reference else None)


@pytest.mark.parametrize("host", ["", "no_room_on_the_host"])
def test_a_sum_over_all_slices_is_compared(request, host):
    if host:
        request.getfixturevalue(host)
    kernel = wrong_at_the_timed_shape(lambda dx, dw: dw[3].add_(0.5))
    found = failure(kernel, X, Input(WIDTH), reference=rms_norm)
    assert (found.tensor, found.worst_index) == ("gradient of input 1", [3])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_loss_is_sliced_though_whole_slices_have_only_ignored_labels(reduction):
    labels = torch.arange(96)
    labels[20:70] = -100

    def reference(x, y):
        return F.cross_entropy(x, y, reduction=reduction)

    passed = check(lambda x, y: reference(x, y), Input(96, 256), labels, reference=reference)
    assert "slices along axis 0 of input 0" in passed.compared[0]


def test_a_mean_that_counts_ignored_labels_is_caught():
    labels = torch.arange(96)
    labels[50] = -100

    def kernel(x, y):
        return F.cross_entropy(x, y, reduction="sum") / len(y)

    assert "is wrong" in failure(kernel, Input(96, 256), labels, reference=F.cross_entropy).message


def far_rows(x):
    return x + F.pad(x, (0, 0, 50, 0))[: len(x)]


def test_rows_that_depend_on_each_other_only_from_afar_are_not_sliced():
    passed = check(far_rows, X, reference=lambda x: far_rows(x), seed=0)
    assert "along rows" not in passed.compared[0]
    assert failure(lambda x: x + 0, X, reference=far_rows).tensor == "output"


def clipped(x):
    return x * (0.1 / x.norm()).clamp(max=1)


@pytest.mark.parametrize("rows", [ROWS, 96])
def test_rows_that_depend_on_each_other_only_at_full_size_are_not_sliced(rows):
    x = Input(rows, 256, low=-0.002, high=0.002)
    passed = check(clipped, x, reference=lambda x: clipped(x), seed=0)
    assert "slices" not in passed.compared[0]
    assert failure(lambda x: x + 0, x, reference=clipped).tensor


@pytest.mark.parametrize("whole_fits", [True, False])
@pytest.mark.parametrize(
    "options",
    [{"ignore_index": 0}, {"ignore_index": 77}, {"weight": torch.linspace(0.5, 1.5, 256)}],
)
def test_a_mean_with_a_denominator_of_its_own_passes(options, whole_fits):
    def reference(x, y):
        if not whole_fits and x.shape == (96, 256):
            raise MemoryError
        return F.cross_entropy(x, y, **options)

    labels = Input(ROWS, integers=256, low=70 if options.get("ignore_index") else 0)
    check(
        lambda x, y: F.cross_entropy(x, y, **options),
        Input(ROWS, 256),
        labels,
        reference=reference,
        seed=0,
    )


def test_attention_is_sliced_by_head():
    each = Input(Dim("heads", 4), Dim("length", 64), 16)

    def reference(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    passed = check(lambda *x: reference(*x), each, each, each, reference=reference, seed=0)
    assert "4 slices along heads" in passed.compared[0]


@pytest.mark.parametrize("group", [1, 3])
def test_grouped_heads_over_segments_are_sliced_by_their_shared_head(group):
    tokens, shared = Dim("tokens", 40), Dim("kv", 4)
    keys = Input(tokens, shared, 8)
    inputs = Input(tokens, shared * Dim("group", group), 8), keys, Offsets(3, tokens)

    def reference(q, k, offsets):
        k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
        return torch.cat([q[a:b] * k[a:b].sum(0) for a, b in pairwise(offsets.tolist())])

    def wrong_in_one_head(q, k, offsets):
        result = reference(q, k, offsets)
        return result + (q.shape[:2] == (40, 4 * group)) * (torch.arange(q.shape[1]) == 2)[:, None]

    assert (
        "4 slices along kv"
        in check(lambda *x: reference(*x), *inputs, reference=reference).compared[0]
    )
    assert failure(wrong_in_one_head, *inputs, reference=reference).worst_index[1] == 2


def test_rows_that_are_a_product_of_dims_are_sliced():
    x = Input(Dim("batch", 4) * Dim("length", 24), 256)
    assert "slices" in check(torch.sin, x, reference=lambda x: x.sin()).compared[0]


def test_a_numpy_reference_is_sliced_too():
    passed = check(torch.sin, X, reference=np.sin, seed=0)
    assert "NumPy reference in fp64, run in" in passed.compared[0]


def test_when_time_is_short_the_result_says_what_was_left_out(monkeypatch):
    monkeypatch.setattr(comparison, "MOST_SECONDS", 0)
    passed = check(rms_norm, X, Input(WIDTH), reference=lambda x, w: rms_norm(x, w), seed=0)
    assert "2 of 32 slices to be compared, and not the sums" in passed.left_out[0]
    kernel = wrong_at_the_timed_shape(lambda dx, dw: dx[-1].mul_(1.01))
    assert failure(kernel, X, Input(WIDTH), reference=rms_norm).worst_index[0] == 95


def test_the_slices_where_an_offset_wraps_come_before_the_drawn_ones():
    slicing = Slicing([SeparableAxis("rows", {"x": 0})])
    shapes = {"x": (2**19 + 1000, 4096)}
    parts, needed = slicing.most_telling_first(slicing.slices(shapes, [100]), shapes, seed=0)
    rows = [range(*part.rows[0]) for part in parts[:needed]]
    for row in (0, 2**17, 2**18, 2**19, 2**19 + 999):
        assert any(row in some for some in rows)
    assert needed < 10 < len(parts) == len(set(parts))


def fitting(most_bytes):
    def reference(x):
        if x.nbytes > most_bytes:
            raise MemoryError
        return x.flatten().softmax(0).view(x.shape)

    return reference


def test_a_reference_that_runs_out_of_memory_gets_a_narrower_dtype():
    passed = check(fitting(1e9), X, reference=fitting(96 * 256 * 4), seed=0)
    assert passed.compared[0].endswith("every element, with reference in fp32")


@pytest.mark.parametrize("x", [X, Input(96, 256)], ids=["Dims", "ints"])
@pytest.mark.parametrize("factor", [0, 2, torch.nan])
def test_a_lack_of_memory_never_drops_a_difference(x, factor):
    def kernel(x):
        return fitting(1e9)(x) * (factor if x.shape == (96, 256) else 1)

    assert failure(kernel, x, reference=fitting(96 * 256 * 4)).tensor
    check(fitting(1e9), x, reference=fitting(96 * 256 * 4), seed=0)


def test_then_it_gets_the_largest_size_that_fits():
    passed = check(fitting(1e9), X, reference=fitting(96 * 256 * 2), seed=0)
    assert "so it was compared at rows=96, width=128" in passed.left_out[0]


@pytest.mark.usefixtures("no_room_on_the_host")
def test_a_kernel_that_is_too_large_for_the_host_is_still_checked():
    x = Input(96, 256)
    passed = check(fitting(1e9), x, reference=fitting(1e9), seed=0)
    assert passed.power < 1e-3
    assert passed.left_out == ["only the timed shape was checked: no other fits on the host"]
    assert failure(lambda x: 1.01 * fitting(1e9)(x), x, reference=fitting(1e9)).tensor


def test_an_overwritten_input_is_reported_and_a_declared_one_is_not():
    def kernel(x):
        return x.mul_(2) if len(x) == 96 else 2 * x

    options = {"reference": lambda x: 2 * x, "gradients": False}
    assert "input 0 was overwritten" in failure(kernel, X, **options).message
    assert check(kernel, X, inplace=[0], **options).compared


@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_other_frameworks_run_the_same_code(framework):
    pytest.importorskip(framework)
    x = Input(96, 256)
    options = {"reference": lambda x: x * x, "framework": framework}
    assert "slices" in check(lambda x: x**2, x, **options).compared[0]
    assert "is wrong" in failure(lambda x: x * abs(x), x, **options).message
