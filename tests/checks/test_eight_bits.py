"""Inputs and results in fp8 and int8."""

import contextlib

import pytest
import torch

from experiments.catalogue.as_large import as_large
from pytest_dlbench import CheckFailed, Dim, Input, check

ROWS, WIDTH = Dim("rows", 64), Dim("width", 128)
X = Input(ROWS, WIDTH)
DTYPES = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def expecting(wrong):
    return pytest.raises(CheckFailed) if wrong else contextlib.nullcontext()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("factor", [1, 1.001])
@pytest.mark.parametrize("given", [False, True])
def test_an_fp8_input_is_exact_and_so_allows_no_more_error(dtype, factor, given):
    def kernel(x, w):
        assert (w.dtype, w.requires_grad) == (DTYPES[dtype], False)
        assert w.float().isfinite().all()
        return factor * x @ w.float().T

    w = torch.randn(8, 128).to(DTYPES[dtype]) if given else Input(8, 128, dtype=dtype)
    with expecting(factor != 1):
        passed = check(kernel, Input(ROWS, 128), w, reference=lambda x, w: x @ w.T, seed=0)
        assert passed.gradients == ["input 0"]


def quantised(x, dtype, factor=1.0):
    scale = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-6) / 400
    return (x / scale * factor).to(dtype), scale


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("reference_rounds", [False, True])
@pytest.mark.parametrize("factor", [1, 0.95])
def test_an_fp8_output_has_its_formats_tolerance(dtype, precision, reference_rounds, factor):
    def reference(x):
        return quantised(x, dtype if reference_rounds else x.dtype)

    with expecting(factor != 1):
        options = {"reference": reference, "precision": precision, "gradients": False}
        check(lambda x: quantised(x, dtype, factor), X, seed=0, **options)


def test_the_output_beside_it_keeps_its_own_tolerance():
    def kernel(x):
        values, scale = quantised(x, torch.float8_e4m3fn)
        return values, scale * 1.001

    with pytest.raises(CheckFailed, match=r"output\[1\] is wrong"):
        check(kernel, X, reference=lambda x: quantised(x, x.dtype))


@pytest.mark.parametrize("large", [False, True])
def test_a_cast_may_saturate_overflow_and_underflow_unless_the_reference_clamps(large):
    def overflowing(x):
        return x.where(x.abs() < 464, torch.nan).to(torch.float8_e4m3fn)

    def saturating(x):
        return x.clamp(-448, 448).to(torch.float8_e4m3fn)

    x = Input(64, 128)
    with as_large() if large else contextlib.nullcontext():
        for kernel in (overflowing, saturating, lambda x: saturating(x / 200)):
            scale = 1 if kernel in (overflowing, saturating) else 200
            check(kernel, x, reference=lambda x, scale=scale: x / scale)
        with expecting(True):
            check(overflowing, x, reference=saturating)
        w = Input(64, 128, dtype="fp8_e4m3")
        check(lambda x, w: x * w.float(), x, w, reference=torch.mul)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("rounding", [torch.round, torch.floor, torch.trunc])
def test_int8_may_differ_where_rounding_could_go_either_way(precision, rounding):
    def kernel(x):
        scale = 127 / x.abs().amax(-1, keepdim=True).float().clamp(min=1e-6)
        return rounding(x * scale).to(torch.int8)

    def reference(x):
        return (x / (x.abs().amax(-1, keepdim=True).clamp(min=1e-6) / 127)).round().to(torch.int8)

    for seed in range(3):
        with expecting(rounding is not torch.round):
            check(kernel, X, reference=reference, precision=precision, seed=seed, gradients=False)


@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_other_frameworks_have_fp8_too(framework):
    module = pytest.importorskip(framework)

    def cast(x, dtype):
        return module.cast(x, dtype) if framework == "tensorflow" else x.astype(dtype)

    def kernel(x, w):
        return cast(x * cast(w, x.dtype), w.dtype)

    inputs = Input(5, 8), Input(8, dtype="fp8_e4m3")
    check(kernel, *inputs, reference=lambda x, w: x * w, framework=framework)
    with expecting(True):
        check(kernel, *inputs, reference=lambda x, w: 1.3 * x * w, framework=framework)


def test_an_8_bit_product_is_not_held_to_the_ceiling_of_a_wider_one(project):
    source = """
    @pytest.mark.dlbench(phases="forward")
    def test_it(dlbench):
        x = Input(4, 4, integers=9, dtype="int8")
        reference = lambda a, b: a.long() @ b.long()
        dlbench(lambda a, b: a.int() @ b.int(), x, x, reference=reference, flops=128)
    """
    project.run(source).assert_outcomes(passed=1)
    [saved] = project.results.values()
    assert saved["missing"]["roofline"] == "products in 8 bits have no measured ceiling"
