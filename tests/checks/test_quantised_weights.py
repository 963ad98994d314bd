"""Weights that are tensor subclasses or packed: their own kernels are checked and timed."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_dlbench import CheckFailed, Dim, Input, check
from pytest_dlbench.errors import CannotRun, DlbenchError

X = Input(Dim("batch", 8), 32)
CALLS = []


class Int8(torch.Tensor):
    """A weight as torchao makes them. `gain` is a fault in its kernel."""

    def __new__(cls, data, scale, gain=1.0, act_quant_kwargs=None):
        return torch.Tensor._make_wrapper_subclass(cls, data.shape, dtype=scale.dtype)

    def __init__(self, data, scale, gain=1.0, act_quant_kwargs=None):
        self.qdata, self.scale, self.gain = data, scale, gain
        self.act_quant_kwargs = act_quant_kwargs

    @classmethod
    def of(cls, weight, *notes):
        scale = weight.detach().abs().amax(1, keepdim=True) / 127
        return cls((weight.detach() / scale).round().to(torch.int8), scale, *notes)

    def dequantize(self):
        return self.qdata * self.scale

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is not F.linear:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        x, weight, *bias = args
        CALLS.append((x.dtype, weight.dtype))
        if weight.act_quant_kwargs:
            x = Int8.of(x).dequantize()
        y = x @ weight.qdata.to(x.dtype).T * weight.scale.T * weight.gain
        return y + bias[0] if bias else y

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func not in (torch.ops.aten.detach.default, torch.ops.aten._to_copy.default):
            raise NotImplementedError(func)
        [weight] = args
        scale = func(weight.scale, **(kwargs or {}))
        return cls(weight.qdata, scale, weight.gain, weight.act_quant_kwargs)


class Boxed(torch.Tensor):
    """Holds one plain tensor, as a sharded or a logging tensor does."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, strides=inner.stride(), dtype=inner.dtype
        )

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        CALLS.append(func)
        result = func(*(a.inner if isinstance(a, cls) else a for a in args), **(kwargs or {}))
        return cls(result) if len(args) == 1 else result


def plain(depth):
    torch.manual_seed(0)
    pairs = ((nn.Linear(32, 32), nn.Tanh()) for _ in range(depth))
    return nn.Sequential(*(layer for pair in pairs for layer in pair))


def quantised(depth, gain=1.0, dynamic=None):
    """The second layer's kernel has the gain."""
    model = plain(depth)
    for index, layer in enumerate(model[::2]):
        weight = Int8.of(layer.weight, gain if index == 1 else 1.0, dynamic)
        layer.weight = nn.Parameter(weight, requires_grad=False)
    return model


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("depth", "dynamic"), [(2, None), (8, None), (2, "int8")])
def test_a_quantised_model_passes_and_is_left_as_found(depth, dynamic, precision):
    model = quantised(depth, dynamic=dynamic)
    before = list(model.parameters())
    CALLS.clear()
    for reference in (None, plain(depth)):
        record = check(model, X, reference=reference, precision=precision, seed=1)
        assert bool(record.gradients) == (not dynamic)
    native = {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]
    assert (native, native) in CALLS
    assert all(now is then for now, then in zip(model.parameters(), before, strict=True))
    assert {weight.dtype for weight in before} == {torch.float32}


@pytest.mark.parametrize(
    ("depth", "dynamic", "gain", "precision", "named"),
    [
        (2, None, 1.002, "fp32", "output"),
        (8, None, 1.002, "fp32", r"layer 2 \(Linear\)"),
        (8, None, 1.05, "bf16", r"layer 2 \(Linear\)"),
        (2, "int8", 1.02, "fp32", r"layer 2 \(Linear\)"),
    ],
)
def test_a_wrong_kernel_is_caught_with_no_reference(depth, dynamic, gain, precision, named):
    with pytest.raises(CheckFailed, match=f"{named} is wrong"):
        check(quantised(depth, gain, dynamic), X, precision=precision, seed=1)


def test_a_reference_with_the_same_kernel_does_not_excuse_it():
    with pytest.raises(CheckFailed):
        check(quantised(2, 1.05), X, reference=quantised(2, 1.05), seed=1)


@pytest.mark.parametrize(
    "damage",
    [
        lambda weight: weight.scale.mul_(1.02),
        lambda weight: weight.scale[3].mul_(1.1),
        lambda weight: weight.qdata.copy_(weight.qdata.flip(1)),
    ],
)
def test_wrongly_quantised_values_are_not_handed_to_the_reference(damage):
    model = quantised(1)
    damage(model[0].weight)
    with pytest.raises(CheckFailed):
        check(model, X, reference=plain(1), seed=1)


def test_a_tolerance_bounds_the_distance_from_the_unquantised_model():
    check(quantised(1), X, reference=plain(1), tolerance="2%", seed=1)
    with pytest.raises(CheckFailed):
        check(quantised(1), X, reference=plain(1), tolerance="0.05%", seed=1)


def test_a_quantised_tensor_may_be_an_argument():
    weight = torch.randn(8, 32)
    check(F.linear, X, Int8.of(weight), seed=1)
    with pytest.raises(CheckFailed):
        check(F.linear, X, Int8.of(weight, 1.01), seed=1)


def test_a_subclass_that_is_trained_has_its_gradient_checked():
    layer = nn.Linear(32, 8)
    weight = layer.weight = nn.Parameter(Boxed(layer.weight.detach()))
    values = weight.inner.clone()
    CALLS.clear()
    assert "parameter weight" in check(layer, X, precision="bf16", seed=1).gradients
    assert torch.ops.aten.addmm.default in CALLS
    assert layer.weight is weight
    assert torch.equal(weight.inner, values)
    with pytest.raises(DlbenchError, match="Make it a module's parameter"):
        check(F.linear, X, weight, seed=1)


@pytest.mark.filterwarnings("ignore")
def test_torchs_own_dynamic_quantisation():
    model = torch.ao.quantization.quantize_dynamic(plain(2))
    check(model, X, reference=plain(2), seed=1)
    with pytest.raises(CannotRun, match="only fp32"):
        check(model, X, precision="bf16")
    recurrent = nn.Sequential(nn.GRU(32, 8))
    model = torch.ao.quantization.quantize_dynamic(recurrent)
    steps = Input(3, Dim("batch", 4), 32)
    assert not check(model, steps, reference=recurrent, tolerance="5%", seed=1).gradients


def test_what_is_timed_is_the_quantised_code_and_its_bytes_and_flops_count(project):
    source = """
        from tests.checks.test_quantised_weights import CALLS, X, quantised

        @pytest.mark.parametrize("dynamic", [None, "int8"])
        def test_it(dlbench, dynamic):
            model = quantised(8, dynamic=dynamic)
            dlbench(model, X, check=False)
            assert len(CALLS) > 100
    """
    CALLS.clear()
    project.run(source).assert_outcomes(passed=3, skipped=1)
    forward = project.results["test_it[None-torch-cpu-fp32-forward]"]
    assert forward["flops"] == 8 * 2 * 8 * 32 * 32
    assert forward["timing"]["peak_memory"] >= 8 * 32 * 32


@pytest.mark.parametrize("name", ["Int8WeightOnly", "Int8DynamicActivationInt8Weight"])
def test_torchao(name):
    torchao = pytest.importorskip("torchao.quantization")
    model = copy.deepcopy(plain(8))
    torchao.quantize_(model, getattr(torchao, f"{name}Config")())
    check(model, X, reference=plain(8), precision="bf16", seed=1)
    model[4].weight.scale.mul_(1.03)
    with pytest.raises(CheckFailed):
        check(model, X, reference=plain(8), seed=1)
