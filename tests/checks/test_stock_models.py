"""What correct stock models do passes with defaults, and a fault planted beside it still fails."""

import warnings
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from pytest_dlbench import CheckFailed, Dim, Input, check
from pytest_dlbench.checks import thresholds
from pytest_dlbench.errors import DlbenchError
from tests.checks.test_model_check import WORDS, Scaled

TOKENS = Input(Dim("batch", 2), 6, integers=4)
BF16 = (torch.bfloat16,)


def stack(*layers):
    """These layers, in a model that is deep enough for the model's check."""
    torch.manual_seed(0)
    return nn.Sequential(*layers, *(nn.Linear(16, 16) for _ in range(7)))


def plant(layer, dtypes=()):
    forward = layer.forward
    layer.forward = lambda *args: Scaled.apply(forward(*args), dtypes)


@dataclass
class Cache:
    keys: list


class Attention(nn.Module):
    """Its keys' bias has no gradient, by symmetry. Its keys leave in a cache."""

    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(16, 16), nn.Linear(16, 16, bias=False)
        self.key_bias = nn.Parameter(torch.randn(16))
        self.glue = lambda scores: scores

    def forward(self, x, cache):
        keys = self.key(x)
        cache.keys.append(keys * 2)
        scores = self.glue(self.query(x) @ (keys + self.key_bias).mT / 4)
        return x + scores.softmax(-1) @ x


class Decoder(nn.Module):
    """It has a padding row, a tied head, a block that is used twice, and returns a cache."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(4, 16, padding_idx=0)
        self.blocks = nn.ModuleList([Attention(), Attention()])
        self.head = nn.Linear(16, 4, bias=False)
        self.head.weight = self.words.weight

    def forward(self, tokens):
        x, cache = self.words(tokens) / 2, Cache([])
        for block in (*self.blocks, self.blocks[0]):
            x = block(x, cache)
        return self.head(x), cache


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("is_large", [False, True])
def test_a_decoder_with_padding_tied_weights_and_a_vanishing_gradient_passes(
    monkeypatch, precision, is_large
):
    if is_large:
        monkeypatch.setattr(thresholds, "LARGE_MODEL", 0)
        monkeypatch.setattr(thresholds, "LARGE_WEIGHT", 0)
    found = check(Decoder(), TOKENS, precision=precision, seed=0)
    assert "each layer" in found.against
    assert not any("key_bias" in text for text in found.rounding)


@pytest.mark.parametrize("where", ["words", "head", "blocks.0.key", "blocks.1.query"])
def test_a_fault_beside_tied_weights_and_a_cache_is_named(where):
    model = Decoder()
    plant(model.get_submodule(where))
    with pytest.raises(CheckFailed, match=rf"backward pass of layer {where} \("):
        check(model, TOKENS, seed=0)


def test_a_fault_in_every_block_that_writes_a_cache_is_named():
    model = Decoder()
    for block in model.blocks:
        block.glue = lambda scores: Scaled.apply(scores, ())
    with pytest.raises(CheckFailed, match=r"backward pass of layer blocks\.\d \(Attention"):
        check(model, TOKENS, seed=0)


def test_a_tied_head_that_is_wrong_in_one_dtype_is_named():
    model = Decoder()
    plant(model.head, BF16)
    with pytest.raises(CheckFailed, match="backward pass of layer head"):
        check(model, TOKENS, precision="bf16", seed=0)


def test_a_gradient_that_should_vanish_and_does_not_is_caught():
    model = Decoder()
    model.blocks[1].key_bias.register_hook(lambda g: g + 0.01 * (g.dtype == torch.float32))
    with pytest.raises(CheckFailed, match=r"key_bias is of size 0\.01 where it should vanish"):
        check(model, TOKENS, seed=0)


@pytest.mark.parametrize("row", [0, -1])
def test_a_bare_embedding_with_a_padding_row_passes_unless_it_is_wrong(row):
    layer = nn.Embedding(4, 8, padding_idx=row)
    assert check(layer, TOKENS, seed=0).power < 0.01
    plant(layer)
    with pytest.raises(CheckFailed, match="gradient of parameter weight is wrong"):
        check(layer, TOKENS, seed=0)


def test_a_row_that_loses_its_gradient_without_being_padding_is_caught():
    model = Decoder()
    lookup = model.words.forward
    model.words.forward = lambda t: torch.where(t[..., None] == 1, lookup(t).detach(), lookup(t))
    with pytest.raises(CheckFailed, match="backward pass of layer words"):
        check(model, TOKENS, seed=0)


TIMM = ("timm.layers", "/lib/site-packages/timm/layers.py")


def layer_from(module, file, formula="x + x.detach().sin()"):
    """A layer whose code seems to lie in this module and file."""
    names = {"__name__": module}
    exec(compile(f"def forward(x): return {formula}", file, "exec"), names)
    layer = nn.Identity()
    layer.forward = names["forward"]
    return layer


def test_an_installed_model_library_may_detach():
    model = stack(layer_from(*TIMM))
    assert check(model, WORDS, seed=0).power < 0.01
    plant(model[0])
    with pytest.raises(CheckFailed, match="backward pass of layer 0"):
        check(model, WORDS, seed=0)


@pytest.mark.parametrize(
    ("module", "file"),
    [("mine.layers", "/lib/site-packages/mine/layers.py"), ("timm.layers", "/fork/timm/layers.py")],
)
def test_a_detach_in_other_code_is_a_fault(module, file):
    with pytest.raises(CheckFailed, match="backward pass of layer 0"):
        check(stack(layer_from(module, file)), WORDS, seed=0)


def test_a_model_may_widen_its_logits_but_not_all_its_work():
    model = stack()
    check(lambda x: model(x).float(), WORDS, precision="bf16", seed=0)
    for layer in model:
        layer.forward = lambda x, f=layer: F.linear(x.float(), f.weight.float(), f.bias.float())
    with pytest.raises(DlbenchError, match="labelled bf16, but the call returned fp32"):
        check(model, WORDS, precision="bf16", seed=0)


# torch's kernel for CPUs sums the gradient of a layer norm's bias in bf16.
MANY_ROWS = Input(2, 1024, 16)


@pytest.fixture
def one_thread():
    """More threads would each have a shorter sum."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


class Gelu(nn.Module):
    """In bf16, 1 + tanh cancels for negative values."""

    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))


class Shift(nn.Module):
    def forward(self, x):
        return x / 4 - 2.5


ROUNDING_LAYERS = {
    "LayerNorm": lambda: (stack(Shift(), nn.LayerNorm(16)), MANY_ROWS),
    "Gelu": lambda: (stack(Shift(), Gelu()), WORDS),
}


def by_hook(layer):
    def louder(module, inputs, output):
        if output.requires_grad and output.dtype in BF16:
            output.register_hook(lambda gradient: gradient * 1.05)

    layer.register_forward_hook(louder)


def by_subclass(layer):
    class Louder(type(layer)):
        def forward(self, x):
            return Scaled.apply(super().forward(x), BF16)

    layer.__class__ = Louder


def by_stock_operators(layer):
    forward = layer.forward

    def louder(x):
        y = forward(x)
        return y + 0.05 * (y - y.detach()) if y.dtype in BF16 else y

    layer.forward = louder


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("kind", ROUNDING_LAYERS)
def test_the_frameworks_own_rounding_is_shown_and_passes(kind):
    [text] = check(*ROUNDING_LAYERS[kind](), precision="bf16", seed=0).rounding
    assert f"own rounding in bf16: in layer 1 ({kind})" in text
    assert "% " in f"{text} "


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("kind", ROUNDING_LAYERS)
@pytest.mark.parametrize("planting", [by_hook, by_subclass, by_stock_operators])
def test_a_fault_in_a_layer_that_rounds_badly_still_fails(kind, planting):
    model, data = ROUNDING_LAYERS[kind]()
    planting(model[1])
    with pytest.raises(CheckFailed, match="backward pass of layer 1 "):
        check(model, data, precision="bf16", seed=0)


@pytest.mark.usefixtures("one_thread")
def test_a_fault_in_the_very_gradient_that_the_framework_rounds_badly_still_fails():
    model, data = ROUNDING_LAYERS["LayerNorm"]()
    norm = model[1]
    norm.forward = lambda x: F.layer_norm(x, [16], norm.weight, Scaled.apply(norm.bias, BF16))
    with pytest.raises(CheckFailed, match=r"gradient of parameter 1\.bias"):
        check(model, data, precision="bf16", seed=0)


class AddWithNarrowSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias):
        return x + bias

    @staticmethod
    def backward(ctx, upstream):
        return upstream, sum(upstream.reshape(-1, 16))


def test_a_users_own_narrow_sum_is_not_the_frameworks_rounding():
    model = stack()
    layer = model[3]
    layer.forward = lambda x: AddWithNarrowSum.apply(x @ layer.weight, layer.bias)
    with pytest.raises(CheckFailed, match=r"gradient of parameter 3\.bias"):
        check(model, Input(2, 1024, 16), precision="bf16", seed=0)


def test_a_formula_that_loses_most_of_its_digits_fails_unless_it_is_a_librarys():
    model = stack(layer_from(*TIMM, "(x + 200) - 200"))
    [text] = check(model, WORDS, precision="bf16", seed=0).rounding
    assert "its output is off by" in text
    model[0].forward = lambda x: (x + 200) - 200
    with pytest.raises(CheckFailed, match="forward pass of layer 0"):
        check(model, WORDS, precision="bf16", seed=0)


class MaskedAttention(nn.Module):
    """Its mask is its dtype's lowest number, and is handed to a layer."""

    def __init__(self, mask):
        super().__init__()
        self.query, self.softmax = nn.Linear(16, 16), nn.Softmax(-1)
        self.register_buffer("mask", mask)

    def forward(self, x):
        lowest = x.new_zeros(5, 5).masked_fill(self.mask, torch.finfo(x.dtype).min)
        heads = self.query(x)[:, None]
        fused = F.scaled_dot_product_attention(heads, heads, heads, lowest)[:, 0]
        return fused + self.softmax(heads[:, 0] @ x.mT / 4 + lowest) @ x


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("diagonal", [1, 0], ids=["causal", "a row with no keys"])
def test_a_mask_of_the_lowest_number_passes_and_hides_no_fault(precision, diagonal):
    model = stack(MaskedAttention(torch.ones(5, 5).triu(diagonal).bool()))
    check(model, WORDS, precision=precision, seed=0)
    plant(model[0].softmax, BF16 if precision == "bf16" else ())
    with pytest.raises(CheckFailed, match=r"backward pass of layer 0\.softmax"):
        check(model, WORDS, precision=precision, seed=0)


class ScaledBranch(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.branch, self.scale = nn.Linear(16, 16), scale

    def forward(self, x):
        return x + self.scale * self.branch(x)


@pytest.mark.parametrize(
    "scale",
    [nn.Parameter(torch.full([16], 1e-9)), nn.Parameter(torch.zeros(())), 1e-5],
    ids=["tiny layer scale", "closed gate", "tiny constant"],
)
def test_a_fault_in_a_branch_with_a_faint_gradient_is_named(scale):
    model = stack(ScaledBranch(scale))
    assert check(model, WORDS, precision="bf16", seed=0).power < 0.05
    plant(model[0].branch)
    with pytest.raises(CheckFailed, match=r"backward pass of layer 0\.branch"):
        check(model, WORDS, precision="bf16", seed=0)


def test_a_padding_row_passes_beside_a_part_that_refuses_float64():
    class Narrow(nn.Linear):
        def forward(self, x):
            if x.dtype == torch.float64:
                raise TypeError("no float64")
            return super().forward(x)

    model = stack(nn.Embedding(4, 16, padding_idx=0), Narrow(16, 16))
    assert "each layer" in check(model, TOKENS, seed=0).against


def test_a_padding_row_passes_inside_a_checkpoint():
    model = stack(nn.Embedding(4, 16, padding_idx=0))
    check(lambda tokens: checkpoint(model, tokens, use_reentrant=False), TOKENS, seed=0)


class DropPath(nn.Module):
    """It draws in its input's dtype, and bf16 gets other numbers than float64."""

    def forward(self, x):
        if not self.training:
            return x * 1
        return x * (torch.rand(len(x), 1, 1, dtype=x.dtype) < 0.5) * 2


def test_a_layer_that_draws_in_its_own_dtype_passes_and_hides_no_fault():
    model = stack(DropPath())
    data = Input(16, 5, 16)
    check(model, data, precision="bf16", seed=0)
    forward = model[0].forward
    model[0].forward = lambda x: Scaled.apply(forward(x), BF16) if model.training else x
    with pytest.raises(CheckFailed, match="backward pass of layer 0"):
        check(model, data, precision="bf16", seed=0)


def test_a_mask_that_a_layer_is_handed_may_meet_its_own():
    class Causal(nn.Module):
        def forward(self, x, padding):
            future = torch.ones(5, 5).triu(1).bool()
            scores = (x @ x.mT + padding).masked_fill(future, torch.finfo(x.dtype).min)
            return scores.softmax(-1) @ x

    class Padded(nn.Sequential):
        def forward(self, x):
            padding = x.new_zeros(5).index_fill(0, torch.tensor(0), torch.finfo(x.dtype).min)
            return self[1](self[0](x, padding))

    check(Padded(Causal(), stack()), WORDS, seed=0)


def test_a_kernel_that_the_user_gave_a_stock_operator_is_not_the_frameworks():
    def backward(upstream, output, axis, dtype):
        gradient = output * (upstream - (upstream * output).sum(axis, keepdim=True))
        return gradient * 1.05 if dtype in BF16 else gradient

    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl("_softmax_backward_data", backward, "CPU")
        with pytest.raises(CheckFailed, match=r"backward pass of layer 0 \(Softmax"):
            check(stack(nn.Softmax(-1)), WORDS, precision="bf16", seed=0)


def test_a_fault_that_does_not_repeat_is_not_the_frameworks_rounding():
    model = stack(nn.Identity())
    seen = set()

    def wrong_for_new_values(x):
        key = (x.dtype, x.requires_grad, float(x.detach().sum()))
        is_new = key not in seen
        seen.add(key)
        # A boundary's copy has a history, so this is wrong only while layers are watched.
        return Scaled.apply(x, BF16) if is_new and not x.is_leaf else x * 1

    model[0].forward = wrong_for_new_values
    with pytest.raises(CheckFailed, match="backward pass of layer 0"):
        check(model, WORDS, precision="bf16", seed=0)


def cancelled(gradient):
    return (gradient + 2**26) - 2**26


def summed_in_pieces(gradient):
    return sum(gradient / 512 for _ in range(512))


@pytest.mark.parametrize(
    ("hook", "precision"), [(cancelled, "fp32"), (cancelled, "bf16"), (summed_in_pieces, "bf16")]
)
def test_a_hook_that_rounds_a_gradient_away_is_not_the_frameworks_rounding(hook, precision):
    model = stack()
    model[3].weight.register_hook(hook)
    with pytest.raises(CheckFailed, match=r"of layer 3 \(Linear\) is wrong.*parameter 3\.weight"):
        check(model, WORDS, precision=precision, seed=0)


def test_a_modules_backward_hook_gets_no_allowance_either():
    model = stack()
    model[3].register_full_backward_hook(lambda _, given, __: ((given[0] + 64) - 64,))
    with pytest.raises(CheckFailed, match="backward pass of layer 3 "):
        check(model, WORDS, precision="bf16", seed=0)


def test_forward_code_that_a_checkpoint_repeats_keeps_its_allowance():
    model = stack(Shift(), Gelu())
    forward = model[1].forward
    model[1].forward = lambda x: checkpoint(forward, x, use_reentrant=False)
    assert check(model, WORDS, precision="bf16", seed=0).rounding


def test_a_note_names_the_gradients_that_are_too_faint():
    [note] = [n for n in check(Decoder(), TOKENS, seed=0).notes if "too faint" in n]
    assert "such as the gradient of parameter blocks.0.key_bias" in note


def test_every_holder_is_named_if_only_a_tied_weights_gradient_is_wrong():
    model = Decoder()
    model.head.forward = lambda x: F.linear(x, Scaled.apply(model.head.weight, (torch.float32,)))
    with pytest.raises(CheckFailed, match=r"words \(Embedding\) or layer head \(Linear\) is wrong"):
        check(model, TOKENS, seed=0)


def test_a_weight_that_other_code_uses_is_not_blamed_on_its_holder_alone():
    model = stack(nn.Embedding(4, 16))

    def with_head(tokens):
        return F.linear(model(tokens), Scaled.apply(model[0].weight, (torch.float32,)))

    with pytest.raises(CheckFailed, match=r"0 \(Embedding\) or other code that uses this weight"):
        check(with_head, TOKENS, seed=0)


@pytest.mark.parametrize("where", ["0.branch", "0.branch.0"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_detach_is_blamed_on_the_layer_that_makes_it(where, when):
    model = stack(ScaledBranch(1.0))
    model[0].branch = nn.Sequential(nn.Sequential(nn.Linear(16, 16)), nn.Linear(16, 16))
    layer = model.get_submodule(where)
    if when == "before":
        layer.register_forward_pre_hook(lambda _, given: given[0].detach())
    else:
        layer.register_forward_hook(lambda _, __, output: output.detach())
    with pytest.raises(CheckFailed, match=rf"backward pass of layer {where} \("):
        check(model, WORDS, seed=0)


@pytest.mark.parametrize("option", [{"max_norm": 1.0}, {"scale_grad_by_freq": True}], ids=str)
@pytest.mark.parametrize("is_large", [False, True])
def test_an_embeddings_options_pass_and_hide_no_fault(monkeypatch, option, is_large):
    if is_large:
        monkeypatch.setattr(thresholds, "LARGE_MODEL", 0)
        monkeypatch.setattr(thresholds, "LARGE_WEIGHT", 0)
    model = Decoder()
    vars(model.words).update(option)
    assert check(model, TOKENS, precision="bf16", seed=0).power < 0.1
    plant(model.words)
    with pytest.raises(CheckFailed, match=r"backward pass of layer words \("):
        check(model, TOKENS, seed=0)


@pytest.mark.parametrize("option", [{"max_norm": 1.0}, {"scale_grad_by_freq": True}], ids=str)
def test_a_bare_embedding_with_such_an_option_passes_unless_it_is_wrong(option):
    layer = nn.Embedding(4, 8, **option)
    assert check(layer, TOKENS, inplace="max_norm" in option, seed=0).power < 0.01
    plant(layer)
    with pytest.raises(CheckFailed, match="gradient of parameter weight is wrong"):
        check(layer, TOKENS, inplace="max_norm" in option, seed=0)
