"""A part that refuses float64 is checked as a kernel, and the rest of its model as a model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from pytest_dlbench import CheckFailed, Dim, Input, check, frameworks, zoo
from tests.checks.test_model_check import Scaled

WORDS = Input(Dim("batch", 3), 5, 16)
NARROW = (torch.float32, torch.bfloat16)


def fused_norm(refuses="forward", takes=NARROW, factors=lambda dtype: {}):
    """An RMS norm with a table of dtypes. `factors` spoils its results, by name."""

    def require(phase, tensor):
        if phase == refuses and tensor.dtype not in takes:
            raise KeyError(tensor.dtype)

    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            require("forward", x)
            ctx.save_for_backward(x, weight)
            y = F.rms_norm(x.float(), x.shape[-1:], weight.float(), 1e-6)
            return (y * factors(x.dtype).get("output", 1)).to(x.dtype)

        @staticmethod
        def backward(ctx, upstream):
            require("backward", upstream)
            x, weight = (tensor.float() for tensor in ctx.saved_tensors)
            scale = (x.square().mean(-1, True) + 1e-6).rsqrt()
            unit, scaled = x * scale, upstream.float() * weight
            of_x = scale * (scaled - unit * (scaled * unit).mean(-1, True))
            of_weight = (upstream.float() * unit).flatten(0, -2).sum(0)
            wrong = factors(upstream.dtype)
            results = of_x * wrong.get("input", 1), of_weight * wrong.get("weight", 1)
            return tuple(result.to(upstream.dtype) for result in results)

    return Norm.apply


def plain_norm(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


class Norm(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn, self.weight = fn, nn.Parameter(torch.ones(16))

    def forward(self, x):
        return self.fn(x, self.weight)


class Block(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(16, 16), Norm(fn), nn.Linear(16, 16)

    def forward(self, x):
        return x + self.down(F.gelu(self.norm(self.up(x))))


class InlineBlock(Block):
    """Its own code refuses float64, between its layers and with a layer's weight."""

    def forward(self, x):
        return x + self.down(F.gelu(self.norm.fn(self.up(x), self.norm.weight)))


class CheckpointedBlock(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def network(fn=None, block=Block):
    torch.manual_seed(0)
    return nn.Sequential(Block(plain_norm), block(fn or fused_norm()), Block(plain_norm))


class Experts(nn.Module):
    """Routes by itself, has kinks, and keeps a loss that passes no boundary."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(16, 4)
        self.weights = nn.Parameter(torch.randn(4, 16, 16) / 4)
        self.spoil = lambda weights: weights

    def forward(self, x):
        assert x.dtype in NARROW
        shares = self.router(x).softmax(-1)
        self.losses.append(shares.square().sum())
        share, choice = shares.max(-1, keepdim=True)
        chosen = self.spoil(self.weights)[choice[..., 0]]
        return x + share * F.relu(x[..., None, :] @ chosen)[..., 0, :]


class Mixture(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(Block(plain_norm), Experts(), Block(plain_norm))

    def forward(self, x):
        self[1].losses = []
        return super().forward(x), self[1].losses.pop()


def narrow_notes(found):
    return [note for note in found.notes if "refuse float64" in note]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("refuses", "block", "named"),
    [
        ("forward", Block, "1.norm (Norm)"),
        ("backward", Block, "1.norm (Norm)"),
        ("backward", InlineBlock, "1 (InlineBlock)"),
        ("forward", CheckpointedBlock, "1.norm (Norm)"),
    ],
)
def test_a_correct_part_passes_and_is_named(refuses, block, named, precision):
    found = check(network(fused_norm(refuses), block), WORDS, precision=precision, seed=0)
    assert "each layer" in found.against
    assert found.power < (0.01 if precision == "fp32" else 0.25)
    assert narrow_notes(found) == [
        f"checked as kernels in fp32, since they refuse float64: layer {named}"
    ]


@pytest.mark.parametrize(("precision", "dtypes"), [("fp32", NARROW), ("bf16", NARROW[1:])])
@pytest.mark.parametrize("result", ["output", "input", "weight"])
@pytest.mark.parametrize(("block", "named"), [(Block, r"1\.norm"), (InlineBlock, "1")])
def test_a_fault_in_the_part_is_named(block, named, result, precision, dtypes):
    fn = fused_norm(factors=lambda dtype: {result: 1.05} if dtype in dtypes else {})
    with pytest.raises(CheckFailed, match=rf"pass of layer {named}(\.norm)? \(\w+\).* is wrong"):
        check(network(fn, block), WORDS, precision=precision, seed=0)


@pytest.mark.parametrize("block", [Block, InlineBlock])
@pytest.mark.parametrize("layer", ["0.down", "1.up", "1.down", "2.up"])
def test_a_small_fault_before_or_after_the_part_is_named(layer, block):
    model = network(block=block)
    linear = model.get_submodule(layer)
    linear.forward = lambda x: F.linear(x * 1.01 - x.detach() * 0.01, linear.weight, linear.bias)
    with pytest.raises(CheckFailed, match=rf"backward pass of layer {layer} \(Linear\)"):
        check(model, WORDS, seed=0)


@pytest.mark.parametrize("lost", [0, 1])
def test_a_gradient_that_the_part_lacks_is_caught(lost):
    right = fused_norm()

    def fn(*tensors):
        return right(*(t.detach() if i == lost else t for i, t in enumerate(tensors)))

    with pytest.raises(CheckFailed, match=r"backward pass of layer 1\.norm"):
        check(network(fn), WORDS, seed=0)


def test_a_part_that_takes_bf16_alone_is_checked_in_that():
    takes = [torch.bfloat16]
    found = check(network(fused_norm(takes=takes)), WORDS, precision="bf16", seed=0)
    assert "in bf16" in narrow_notes(found)[0]
    wrong = fused_norm(takes=takes, factors=lambda _: {"input": 1.2})
    with pytest.raises(CheckFailed, match=r"backward pass of layer 1\.norm"):
        check(network(wrong), WORDS, precision="bf16", seed=0)


class Branch(nn.Module):
    def __init__(self, fn, takes):
        super().__init__()
        self.fn, self.takes = fn, takes
        self.first, self.second, self.tanh = nn.Linear(16, 16), nn.Linear(16, 16), nn.Tanh()

    def forward(self, x):
        assert x.dtype in self.takes
        return self.fn(self, x)


def check_branch(fn, precision):
    torch.manual_seed(0)
    block = Block(plain_norm)
    block.down = Branch(fn, NARROW if precision == "fp32" else NARROW[1:])
    return check(nn.Sequential(block, Block(plain_norm)), WORDS, precision=precision, seed=0)


DROPS = {
    "argument": lambda own, x: x + own.first(x.detach()),
    "between": lambda own, x: x + own.second(own.first(x).detach()),
    "no_grad": lambda own, x: x + torch.no_grad()(own.tanh)(x),
    "result": lambda own, x: x.sin().detach(),
}


@pytest.mark.parametrize(("drop", "precision"), [*((d, "fp32") for d in DROPS), ("result", "bf16")])
def test_a_gradient_that_is_dropped_at_the_edge_of_the_part_is_caught(drop, precision):
    with pytest.raises(CheckFailed, match=r"pass (of|through) layer 0\.down \(Branch\) is wrong"):
        check_branch(DROPS[drop], precision)


def test_a_mask_and_an_unused_tensor_need_no_gradient():
    def fn(own, x):
        own.second(x.detach())
        return x * own.first((x > 0).to(x.dtype))

    assert check_branch(fn, "fp32").power < 0.01


def without_gradient(tensor, index):
    held = torch.zeros(tensor.shape, dtype=torch.bool)
    held[index] = True
    return torch.where(held, tensor.detach(), tensor)


@pytest.mark.parametrize(
    ("rows", "columns", "error"), [(1, 0, r"\d\d"), (12, 0, r"([6-9]\d|1\d\d)"), (0, 8, r"\d\d+")]
)
def test_what_a_gradient_in_bf16_leaves_out_is_caught(rows, columns, error):
    def fn(own, x):
        weight = without_gradient(own.first.weight, slice(rows))
        return F.linear(without_gradient(x, (..., slice(columns))), weight)

    with pytest.raises(CheckFailed, match=rf"layer 0\.down \(Branch\) is wrong.* {error}% off"):
        check_branch(fn, "bf16")


def test_kinks_in_bf16_pass_and_the_error_that_may_hide_is_noted():
    found = check_branch(lambda own, x: F.relu(x), "bf16")
    assert any("may go unseen up to" in note for note in found.notes)


def test_parts_may_refuse_in_different_passes():
    model = nn.Sequential(*(Block(fused_norm(phase)) for phase in ("forward", "backward") * 2))
    assert narrow_notes(check(model, WORDS, seed=0))[0].count("(Norm)") == 4
    model = nn.Sequential(Block(fused_norm()), InlineBlock(fused_norm("backward")), model[0])
    assert "layer 1 (InlineBlock)" in narrow_notes(check(model, WORDS, seed=0))[0]


def test_experts_pass_unless_they_are_wrong():
    model = Mixture()
    assert check(model, WORDS, seed=0).power < 0.02
    model[1].spoil = lambda weights: Scaled.apply(weights, ())
    with pytest.raises(CheckFailed, match=r"backward pass of layer 1 \(Experts\)"):
        check(model, WORDS, seed=0)


class Router(nn.Linear):
    """Its scores are so close that bf16 ranks some of them differently."""

    def __init__(self, sign_in_bf16):
        super().__init__(16, 4)
        self.sign_in_bf16 = sign_in_bf16

    def forward(self, x):
        scores = (super().forward(x) / 8).softmax(-1)
        if x.dtype == torch.bfloat16 and self.sign_in_bf16 < 0:
            return scores.topk(2).values, scores.topk(2, largest=False).indices
        return tuple(scores.topk(2))


class Routed(nn.Module):
    def __init__(self, sign_in_bf16=1):
        super().__init__()
        self.router, self.experts = Router(sign_in_bf16), nn.Embedding(4, 16)

    def forward(self, x):
        shares, choices = self.router(x)
        return x + (shares[..., None] * self.experts(choices)).sum(-2)


def test_a_near_tie_in_bf16_passes_and_a_wrong_choice_does_not():
    rows = Input(Dim("batch", 3), 50, 16)
    check(nn.Sequential(*network(), Routed()), rows, precision="bf16", seed=0)
    with pytest.raises(CheckFailed, match="layer 3"):
        check(nn.Sequential(*network(), Routed(-1)), rows, precision="bf16", seed=0)


def test_the_code_around_the_layers_may_refuse_too():
    model, right = network(plain_norm), fused_norm()
    wrong = fused_norm(factors=lambda _: {"input": 1.05})
    found = check(lambda x: right(model(x), model[0].norm.weight), WORDS, seed=0)
    assert narrow_notes(found)[0].endswith("the code around the layers")
    with pytest.raises(CheckFailed, match="backward pass of the code around the layers"):
        check(lambda x: wrong(model(x), model[0].norm.weight), WORDS, seed=0)


def test_a_layer_that_sums_into_fp32_passes():
    def norm(x, weight):
        total = torch.zeros(x.shape, dtype=torch.float32)
        return total.index_add_(0, torch.arange(len(x)), x.float() * weight).to(x.dtype)

    assert check(network(norm), WORDS, seed=0).power < 0.01


def test_a_padding_row_passes_inside_the_part_and_before_it():
    class FusedEmbedding(nn.Embedding):
        def forward(self, tokens):
            assert self.weight.dtype in NARROW
            return super().forward(tokens)

    for embedding in (FusedEmbedding, nn.Embedding):
        model = nn.Sequential(embedding(4, 16, padding_idx=0), *network())
        nn.init.normal_(model[0].weight)
        assert check(model, Input(Dim("batch", 3), 5, integers=4), seed=0).power < 0.01


def test_running_statistics_inside_the_part_are_kept():
    class FusedBatchNorm(nn.BatchNorm1d):
        def forward(self, x):
            assert x.dtype in NARROW
            return super().forward(x)

    model = nn.Sequential(*network(plain_norm), FusedBatchNorm(5))
    before = copy.deepcopy(model.state_dict())
    assert narrow_notes(check(model, WORDS, seed=0))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert type(model[3]._parameters) is dict


@pytest.mark.parametrize("theirs", [plain_norm, fused_norm()], ids=["wide", "narrow"])
def test_a_reference_sees_a_wrong_formula_in_the_part(theirs):
    check(network(), WORDS, reference=network(theirs), seed=0)
    wrong = fused_norm(factors=lambda _: dict.fromkeys(["output", "input", "weight"], 1.01))
    with pytest.raises(CheckFailed, match=r"(?s)against the reference.* is layer 1\.norm"):
        check(network(wrong), WORDS, reference=network(theirs), seed=0)


def test_a_forward_pass_alone_says_that_nothing_vouches_for_the_part():
    found = check(network(), WORDS, gradients=False, seed=0)
    assert any("nothing vouches" in note for note in found.notes)


@pytest.mark.parametrize("factor", [1, 1.05])
def test_keras(factor):
    tf, keras = pytest.importorskip("tensorflow"), pytest.importorskip("keras")
    scaled = tf.custom_gradient(lambda x: (tf.identity(x), lambda upstream: upstream * factor))

    class InFp32(keras.layers.Dense):
        def call(self, x):
            return tf.tanh(tf.cast(x, tf.float32) @ scaled(self.kernel + 0)) + self.bias

    layers = [keras.layers.Dense(16, "tanh") for _ in range(7)]
    layers.insert(3, InFp32(16, name="fused"))
    model = keras.Sequential([keras.Input((5, 16)), *layers])
    if factor == 1:
        assert narrow_notes(check(model, WORDS, seed=0))[0].endswith("layer fused (InFp32)")
    else:
        with pytest.raises(CheckFailed, match=r"backward pass of layer fused \(InFp32\)"):
            check(model, WORDS, seed=0)


@pytest.mark.parametrize("factor", [1, 1.05])
def test_jax(factor):
    jax = pytest.importorskip("jax")
    model = frameworks.load("jax").build(zoo.Chain(*[zoo.Dense(16, 16, 2.0)] * 8), [(3, 5, 16)]).fn
    table = {"float32": factor}
    fused = jax.custom_vjp(lambda x: x)
    fused.defvjp(lambda x: (x, None), lambda _, upstream: (upstream * table[upstream.dtype.name],))
    right = model.children["4"]._run
    model.children["4"]._run = lambda module, x: right(module, fused(x))
    if factor == 1:
        assert narrow_notes(check(model, WORDS, seed=0))[0].endswith("layer 4 (Dense)")
    else:
        with pytest.raises(CheckFailed, match=r"backward pass of layer 4 \(Dense\)"):
            check(model, WORDS, seed=0)


@pytest.mark.parametrize("library", ["flax.nnx", "equinox"])
def test_a_jax_library(library):
    jax, layers = pytest.importorskip("jax"), pytest.importorskip(library)
    is_flax = library == "flax.nnx"

    def build(factor):
        table = {"float32": factor}
        fused = jax.custom_vjp(lambda weight: weight)
        fused.defvjp(lambda w: (w, None), lambda _, g: (g * table[g.dtype.name],))

        class Scale(layers.Module):
            weight: object

            def __init__(self):
                ones = jax.numpy.ones(16)
                self.weight = layers.Param(ones) if is_flax else ones

            def __call__(self, x, key=None):
                return jax.numpy.tanh(x * fused(self.weight[...]))

        if is_flax:
            linear = [layers.Linear(16, 16, rngs=layers.Rngs(0)) for _ in range(2)]
            return layers.Sequential(linear[0], Scale(), linear[1])
        linear = [layers.nn.Linear(16, 16, key=jax.random.key(0)) for _ in range(2)]
        return layers.nn.Sequential([linear[0], Scale(), linear[1]])

    rows = Input(Dim("batch", 3), 16) if is_flax else Input(16)
    assert narrow_notes(check(build(1), rows, model=True, seed=0))[0].endswith("(Scale)")
    wrong = build(1.05)
    with pytest.raises(CheckFailed, match=r"backward pass of layer \S+ \(Scale\)"):
        check(wrong, rows, model=True, reference=copy.deepcopy(wrong), seed=0)
