"""torch operators with one planted fault each."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

from experiments.catalogue.entry import Catalogue, Op, op
from experiments.catalogue.parts import (
    MATRIX,
    ROWS,
    VECTOR,
    WIDTH,
    custom,
    raw,
    rms_norm,
    rms_norm_gradients,
    row_max,
    softmax,
    softmax_gradient,
    wide,
)
from pytest_dlbench import Dim, Input

fault = Catalogue("torch")
BOTH = ("fp32", "bf16")
MILLION = Input(Dim("rows", 1024), Dim("width", 1024))


def sine(backward, argument=MATRIX) -> Op:
    return op(custom(torch.sin, backward), torch.sin, argument)


def norm(backward) -> Op:
    return op(custom(rms_norm, backward), rms_norm, MATRIX, VECTOR)


@fault("scale")
def tenth_of_a_percent() -> Op:
    return sine(lambda g, x: g * x.cos() * 1.001, Input(1024, 1024))


@fault("scale", "bf16")
def five_percent() -> Op:
    return sine(lambda g, x: g * x.cos() * 1.05, Input(1024, 1024))


@fault("scale", "bf16")
def five_percent_at_the_timed_shape_only() -> Op:
    return sine(lambda g, x: g * x.cos() * (1.05 if x.numel() == 2**20 else 1), MILLION)


@fault("scale", "bf16")
def five_percent_among_kinks() -> Op:
    skewed = custom(torch.clone, lambda g, x: g * 1.05)

    def mlp(x, a, b):
        return ((x @ a).relu() @ b).relu()

    inner = Dim("inner", 48)
    weights = Input(WIDTH, inner), Input(inner, inner)
    return op(lambda x, a, b: mlp(skewed(x), a, b), mlp, MATRIX, *weights)


@fault("scale", *BOTH)
def wrong_sign() -> Op:
    return sine(lambda g, x: -g * x.cos())


@fault("scale", *BOTH)
def missing_term() -> Op:
    def backward(g, x, w):
        scale = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        return g * w * scale, rms_norm_gradients(g, x, w)[1]

    return norm(backward)


@fault("scale", *BOTH)
def no_gradient_for_an_input() -> Op:
    return norm(lambda *args: (rms_norm_gradients(*args)[0], None))


@fault("scale")
def zero_gradient_of_a_wide_softmax() -> Op:
    return op(custom(softmax, lambda g, x: torch.zeros_like(x)), softmax, Input(4, 100_000))


@fault("scale")
def no_gradient_for_a_parameter() -> Op:
    class Linear(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight, self.bias.detach())

    return op(Linear(32, 16), nn.Linear(32, 16), Input(ROWS, 32))


@fault("scale", *BOTH)
def weight_of_ones_forgotten() -> Op:
    apply = custom(rms_norm, lambda g, x, w: rms_norm_gradients(g, x, torch.ones_like(w)))

    class Norm(nn.RMSNorm):
        def forward(self, x):
            return apply(x, self.weight)

    return op(Norm(32, 1e-6), nn.RMSNorm(32, 1e-6), Input(ROWS, 32))


@fault("upstream", *BOTH)
def upstream_ignored() -> Op:
    return sine(lambda g, x: x.cos())


@fault("upstream")
def upstream_read_as_a_scalar() -> Op:
    return sine(lambda g, x: g.flatten()[0] * x.cos())


@fault("upstream")
def two_upstreams_mixed() -> Op:
    def both(x):
        return x.sin(), x.cos()

    return op(custom(both, lambda g, h, x: h * x.cos() - g * x.sin()), both, MATRIX)


@fault("strides", *BOTH)
def input_strides_ignored() -> Op:
    return op(
        custom(lambda x, w: rms_norm(raw(x), w), rms_norm_gradients), rms_norm, MATRIX, VECTOR
    )


@fault("strides", *BOTH)
def upstream_strides_ignored() -> Op:
    return sine(lambda g, x: raw(g) * x.cos())


@fault("strides")
def row_stride_ignored() -> Op:
    def forward(x):
        return raw(x if x.stride(-1) == 1 and 0 not in x.stride() else x.contiguous()).sin()

    return op(custom(forward, lambda g, x: g * x.cos()), torch.sin, MATRIX)


@fault("strides")
def sliced_weight_misread() -> Op:
    return norm(lambda g, x, w: rms_norm_gradients(g, x, raw(w)))


@fault("strides")
def expanded_upstream_misread() -> Op:
    return sine(lambda g, x: (raw(g) if 0 in g.stride() else g) * x.cos())


@fault("tails", *BOTH)
def tail_dropped() -> Op:
    def backward(g, x):
        dx, whole = g * x.cos(), x.shape[-1] // 128 * 128
        if whole:
            dx[:, whole:] = 0
        return dx

    return sine(backward)


@fault("tails", *BOTH)
def padding_enters_a_sum() -> Op:
    def layer_norm(x):
        padded = F.pad(wide(x), (0, -x.shape[-1] % 16))
        mean = padded.sum(-1, keepdim=True) / x.shape[-1]
        variance = (padded - mean).square().sum(-1, keepdim=True) / x.shape[-1]
        return ((x - mean) * (variance + 1e-5).rsqrt()).to(x.dtype)

    return op(layer_norm, lambda x: F.layer_norm(x, x.shape[-1:]), MATRIX)


@fault("tails")
def padding_enters_a_maximum() -> Op:
    return op(lambda x: row_max(F.pad(x, (0, -x.shape[-1] % 16))), row_max, MATRIX)


@fault("tails")
def whole_block_dropped() -> Op:
    def total(x):
        width = x.shape[-1]
        return x[:, : (width - 1) // 64 * 64 + width % 64].sum(-1)

    return op(total, lambda x: x.sum(-1), Input(ROWS, Dim("width", 1000)))


@fault("shapes", *BOTH)
def single_row_skipped() -> Op:
    def backward(g, x, w):
        dx, dw = rms_norm_gradients(g, x, w)
        return dx, dw * (len(x) > 1)

    return norm(backward)


@fault("shapes")
def broadcast_not_summed() -> Op:
    return op(
        custom(torch.add, lambda g, x, b: (g, g[0])),
        torch.add,
        Input(Dim("rows", 1, max=8), WIDTH),
        VECTOR,
    )


@fault("shapes")
def transpose_hidden_by_a_square() -> Op:
    def backward(g, x):
        return (g / x.shape[0]).unsqueeze(-1).expand_as(x)

    def mean(x):
        return x.mean(-1)

    return op(custom(mean, backward), mean, Input(Dim("rows", 64), Dim("width", 64)))


@fault("size", *BOTH)
def offsets_wrap() -> Op:
    def backward(g, x):
        offsets = torch.arange(x.numel()).to(torch.int16).long() % 65536
        return g * x.flatten()[offsets].view(x.shape).cos()

    return sine(backward, Input(Dim("rows", 300), WIDTH))


@fault("size")
def path_chosen_by_size() -> Op:
    return sine(lambda g, x: g * (x.cos() if x.numel() < 16000 else 1 - x * x / 2))


@fault("size", "bf16", "fp16")
def narrow_accumulator() -> Op:
    def backward(g, x, b):
        total = torch.zeros_like(b)
        for row in g:
            total += row
        return g, total

    return op(custom(torch.add, backward), torch.add, Input(Dim("rows", 2048), 16), Input(16))


@fault("size", *BOTH)
def three_wrong_elements() -> Op:
    def backward(g, x):
        dx = (g * x.cos()).contiguous()
        dx.view(-1)[1_000_000:1_000_003] += 1
        return dx

    return sine(backward, MILLION)


@fault("overflow", *BOTH)
def softmax_without_its_maximum() -> Op:
    return op(
        lambda x: (wide(x).exp() / wide(x).exp().sum(-1, keepdim=True)).to(x.dtype), softmax, MATRIX
    )


@fault("overflow")
def overflow_in_the_backward_pass() -> Op:
    return op(custom(F.softplus, lambda g, x: g * x.exp() / (1 + x.exp())), F.softplus, MATRIX)


@fault("overflow", "fp16")
def squares_overflow() -> Op:
    return op(
        lambda x, w: x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w,
        rms_norm,
        MATRIX,
        VECTOR,
    )


@fault("far values", *BOTH)
def upper_clamp_forgotten() -> Op:
    return op(custom(F.relu6, lambda g, x: g * (x > 0)), F.relu6, MATRIX)


@fault("far values", "bf16")
def soft_cap_with_no_slope() -> Op:
    def cap(x):
        return 50 * (x / 50).tanh()

    return op(custom(cap, lambda g, x: g), cap, MATRIX)


@fault("far values")
def epsilon_outside_the_root() -> Op:
    def norm(x):
        return x / (x.norm(dim=-1, keepdim=True) / 128**0.5 + 1e-5)

    return op(norm, lambda x: F.rms_norm(x, [128], eps=1e-5), Input(ROWS, 128))


@fault("ties", *BOTH)
def every_tied_maximum_gets_it_all() -> Op:
    backward = lambda g, x: g.unsqueeze(-1) * (x == x.amax(-1, keepdim=True))  # noqa: E731
    return op(custom(row_max, backward), row_max, MATRIX)


@fault("ties")
def neither_of_two_equals_gets_any() -> Op:
    return op(
        custom(torch.maximum, lambda g, a, b: (g * (a > b), g * (b > a))),
        torch.maximum,
        MATRIX,
        MATRIX,
    )


@fault("ties", *BOTH)
def slope_of_two_at_zero() -> Op:
    return op(custom(torch.relu, lambda g, x: g * ((x > 0) + 2 * (x == 0))), torch.relu, MATRIX)


@fault("ties", *BOTH)
def slope_of_two_where_two_inputs_agree() -> Op:
    def distance(x, y):
        return (x - y).abs()

    def backward(g, x, y):
        slope = (x - y).sign() + 2 * (x == y)
        return g * slope, -g * slope

    return op(custom(distance, backward), distance, MATRIX, MATRIX)


@fault("ties", *BOTH)
def division_by_an_exact_zero() -> Op:
    return op(custom(torch.abs, lambda g, x: g * x / x.abs()), torch.abs, MATRIX)


@fault("ties")
def norm_of_a_zero_row() -> Op:
    return op(lambda x: x.square().sum(-1).sqrt(), lambda x: x.norm(dim=-1), MATRIX)


@fault("ties")
def fully_masked_row() -> Op:
    def masked(x, keep):
        return x.masked_fill(~keep, -torch.inf).softmax(-1)

    def reference(x, keep):
        return x.masked_fill(~keep, -1e30).softmax(-1) * keep

    return op(masked, reference, MATRIX, Input(ROWS, Dim("width", 256), mask=True))


@fault("ties")
def first_block_fully_masked() -> Op:
    def online(x, keep):
        scores = x.masked_fill(~keep, -torch.inf)
        first = scores[:, :32].amax(-1, keepdim=True) * keep.any(-1, keepdim=True)
        return reference(x, keep) * (1 + (first - first).detach().where(keep.any(-1, True), 0))

    def reference(x, keep):
        return x.masked_fill(~keep, -1e30).softmax(-1) * keep

    return op(online, reference, MATRIX, Input(ROWS, WIDTH, mask=True))


@fault("indices", *BOTH)
def scatter_assigns() -> Op:
    def backward(g, table, index):
        return torch.zeros_like(table).index_copy_(0, index, g), None

    def lookup(table, index):
        return table[index]

    return op(
        custom(lookup, backward),
        lookup,
        Input(20_000, 4),
        Input(Dim("tokens", 16), integers=20_000),
    )


@fault("indices")
def ignored_labels_counted() -> Op:
    def loss(x, labels):
        return F.cross_entropy(x, labels, reduction="sum") / len(labels)

    return op(loss, F.cross_entropy, MATRIX, Input(ROWS, integers=WIDTH, ignore=-100))


@fault("overwriting")
def input_overwritten() -> Op:
    def backward(g, x):
        return g * x.data.cos_()

    return sine(backward)


@fault("overwriting")
def upstream_overwritten() -> Op:
    return sine(lambda g, x: (g if g.is_contiguous() else g.clone()).mul_(x.cos()))


@fault("state")
def cached_by_address() -> Op:
    cache = {}

    def forward(x):
        # Holding the tensor keeps the address from being given to another.
        return cache.setdefault((x.data_ptr(), x.shape), (x, x.sin()))[1].clone()

    return op(custom(forward, lambda g, x: g * x.cos()), torch.sin, MATRIX)


@fault("state")
def activation_kept_in_a_global() -> Op:
    kept = {}

    def forward(x):
        kept["x"] = x
        return x.sin()

    return op(custom(forward, lambda g, x: g * kept["x"].cos()), torch.sin, MATRIX)


@fault("state")
def output_never_written() -> Op:
    return op(custom(torch.empty_like, lambda g, x: g * x.cos()), torch.sin, MATRIX)


@fault("state", timed=True)
def wrong_after_many_calls() -> Op:
    calls = itertools.count()
    return op(lambda x: x.sin() * (1 if next(calls) < 1000 else 0.5), torch.sin, MATRIX)


@fault("first call")
def first_call_at_each_shape() -> Op:
    tuned = set()

    def kernel(x):
        first = x.shape not in tuned
        tuned.add(x.shape)
        return x.sin() * (3 if first else 1)

    return op(kernel, torch.sin, MATRIX)


@fault("precision")
def half_precision_inside() -> Op:
    return op(
        lambda a, b: a.half().to(a.dtype) @ b, torch.matmul, MATRIX, Input(WIDTH, Dim("n", 32))
    )


@fault("precision")
def half_precision_inside_the_backward_pass() -> Op:
    return op(
        custom(softmax, lambda g, x: softmax_gradient(g.half().to(g.dtype), x)), softmax, MATRIX
    )


@fault("paths", *BOTH)
def no_grad_path_differs() -> Op:
    return op(lambda x: F.silu(x) if torch.is_grad_enabled() else F.gelu(x), F.silu, MATRIX)


@fault("paths")
def evaluation_path_differs() -> Op:
    class Norm(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x) if self.training else x * self.weight

    return op(Norm(8), nn.BatchNorm1d(8), Input(Dim("rows", 64, min=2), 8))


@fault("paths")
def compiled_path_differs() -> Op:
    torch.compiler.reset()

    def kernel(x):
        return x.sin() * (1.01 if torch.compiler.is_compiling() else 1)

    return op(torch.compile(kernel, backend="aot_eager"), torch.sin, MATRIX)


@fault("dropout")
def dropout_not_rescaled() -> Op:
    return op(lambda x: x * (torch.rand(x.shape) > 0.2), lambda x: F.dropout(x, 0.2), MATRIX)


@fault("dropout")
def dropout_redraws_its_mask() -> Op:
    def drop(x):
        return x * (torch.rand_like(x) > 0.5) * 2

    return op(custom(drop, lambda g, x: drop(g)), F.dropout, MATRIX)


@fault("dropout")
def one_mask_for_all_rows() -> Op:
    return op(lambda x: x * F.dropout(torch.ones_like(x[:1])), F.dropout, MATRIX)


@fault("statistics")
def wrong_momentum() -> Op:
    return op(nn.BatchNorm1d(8, momentum=0.9), nn.BatchNorm1d(8), Input(Dim("rows", 64, min=2), 8))


@fault("second order")
def backward_not_differentiable() -> Op:
    return op(custom(torch.sin, lambda g, x: g * x.detach().cos()), torch.sin, MATRIX, order=2)
