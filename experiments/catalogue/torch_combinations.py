"""Faults that need two things at once, or that a blunt comparison misses. Each has a twin."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from experiments.catalogue.entry import Catalogue, Op, op, with_twin
from experiments.catalogue.parts import MATRIX, ROWS, WIDTH, custom, wide
from pytest_dlbench import Dim, Input

fault = Catalogue("torch")
correct = Catalogue("torch")
EXPERTS = Input(ROWS, Dim("experts", 8, min=2))


pair = partial(with_twin, fault, correct)


@pair("corners", "fp32", "bf16")
def padding_in_the_maximum_of_a_short_row(wrong: bool) -> Op:
    """Zeros pad the row. They win only if it is all far below zero, which a long one never is."""

    def logsumexp(x):
        padded = F.pad(wide(x), (0, 1), value=0 if wrong else -torch.inf)
        top = padded.amax(-1, keepdim=True).detach()
        return ((wide(x) - top).exp().sum(-1).log() + top[:, 0]).to(x.dtype)

    return op(logsumexp, lambda x: x.logsumexp(-1), Input(Dim("rows", 32), WIDTH))


@pair("corners", "fp32", "bf16")
def path_for_one_row_without_the_maximum(wrong: bool) -> Op:
    def softmax(x):
        if wrong and len(x) == 1 and x.shape[1] > 40:
            return (wide(x).exp() / wide(x).exp().sum()).to(x.dtype)
        return x.softmax(-1)

    return op(softmax, lambda x: x.softmax(-1), MATRIX)


def losses(logits, labels):
    return F.cross_entropy(wide(logits), labels, reduction="none")


def stock_losses(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none")


def fused_losses(wrong: bool):
    def backward(g, logits, labels):
        p = wide(logits).softmax(-1)
        if wrong:
            p = wide(p.to(logits.dtype))
        return ((p - F.one_hot(labels, p.shape[1])) * g[:, None]).to(logits.dtype), None

    return custom(losses, backward)


@pair("confident logits", "bf16", "fp16")
def probability_rounded_before_the_subtraction(wrong: bool) -> Op:
    return op(fused_losses(wrong), stock_losses, MATRIX, Input(ROWS, integers=WIDTH))


@pair("confident logits", "bf16")
def sigmoid_rounded_before_the_subtraction(wrong: bool) -> Op:
    def loss(x, target):
        return F.binary_cross_entropy_with_logits(wide(x), wide(target))

    def backward(g, x, target):
        p = x.sigmoid() if wrong else wide(x).sigmoid()
        return ((wide(p) - target) * g / x.numel()).to(x.dtype), None

    return op(custom(loss, backward), loss, MATRIX, Input(ROWS, WIDTH, low=0, high=1, grad=False))


@correct("confident logits", "bf16", "fp16")
def stock_cross_entropy_against_a_wide_one() -> Op:
    return op(stock_losses, losses, MATRIX, Input(ROWS, integers=WIDTH))


@correct("confident logits", "bf16")
def gate_that_only_looks_like_a_label() -> Op:
    def reference(x, gate):
        return (wide(x).tanh() * gate).to(x.dtype)

    return op(lambda x, gate: x.tanh() * gate, reference, MATRIX, Input(ROWS, WIDTH, low=0, high=1))


@correct("corners", "bf16")
def running_logsumexp_of_one_element() -> Op:
    def reference(x):
        return wide(x).logcumsumexp(-1).to(x.dtype)

    return op(lambda x: x.logcumsumexp(-1), reference, Input(Dim("rows", 32), Dim("width", 64)))


def linear_that_skips(wrong: bool):
    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w, b):
            ctx.save_for_backward(x, w)
            return F.linear(x, w, b)

        @staticmethod
        def backward(ctx, g):
            x, w = ctx.saved_tensors
            needs = ctx.needs_input_grad
            needs_bias = needs[1] if wrong else needs[2]
            return (
                g @ w if needs[0] else None,
                g.mT @ x if needs[1] else None,
                g.sum(0) if needs_bias else None,
            )

    return lambda *args: Linear.apply(*args)


@pair("frozen")
def bias_skipped_with_a_frozen_weight(wrong: bool) -> Op:
    return op(linear_that_skips(wrong), F.linear, MATRIX, Input(16, WIDTH), Input(16))


@pair("frozen")
def bias_skipped_with_a_frozen_parameter(wrong: bool) -> Op:
    class Layer(nn.Linear):
        def forward(self, x):
            return linear_that_skips(wrong)(x, self.weight, self.bias)

    return op(Layer(32, 16), nn.Linear(32, 16), Input(ROWS, 32))


@pair("blunt", "bf16")
def reference_that_rounds_early_too(wrong: bool) -> Op:
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(1024, [128], generator=generator)
    logits = torch.randn(128, 1024, generator=generator) + 14 * F.one_hot(labels, 1024)
    return op(fused_losses(wrong), stock_losses, logits, labels)


@pair("blunt", "bf16")
def fifteen_percent_at_large_angles(wrong: bool) -> Op:
    factor = 1.15 if wrong else 1
    sine = custom(torch.sin, lambda g, x: g * x.cos() * factor)
    return op(sine, torch.sin, Input(ROWS, WIDTH, low=40, high=60))


@pair("blunt", "bf16")
def wrong_away_from_the_poles(wrong: bool) -> Op:
    def backward(g, x):
        tangent = wide(x).tan()
        return (g * ((2 if wrong else 1) + tangent.square())).to(x.dtype)

    return op(custom(torch.tan, backward), torch.tan, torch.linspace(-9, 9, 2000))


def sorted_routing(scores):
    best, chosen = scores.sort(dim=-1, descending=True, stable=True)
    return best[:, :2].softmax(-1), chosen[:, :2]


@pair("indices", "fp32", "bf16")
def second_expert_off_by_one(wrong: bool) -> Op:
    def route(scores):
        weights, chosen = wide(scores).softmax(-1).topk(2)
        if wrong:
            chosen = (chosen + torch.tensor([0, 1])) % scores.shape[1]
        return (weights / weights.sum(-1, keepdim=True)).to(scores.dtype), chosen

    return op(route, sorted_routing, EXPERTS)


@pair("indices", "fp32", "bf16")
def one_index_twice_at_a_tie(wrong: bool) -> Op:
    def top_two(scores):
        best, chosen = scores.topk(2)
        if wrong:
            chosen = (scores[:, None] == best[..., None]).byte().argmax(-1)
        return chosen

    return op(top_two, lambda scores: sorted_routing(scores)[1], EXPERTS)


@correct("indices", "fp32", "bf16")
def sigmoids_that_saturate() -> Op:
    def reference(scores):
        best, chosen = scores.topk(2)
        return best.sigmoid(), chosen

    def route(scores):
        weights, chosen = wide(scores).sigmoid().topk(2)
        return weights.to(scores.dtype), chosen

    return op(route, reference, EXPERTS)


@correct("indices")
def routing_behind_a_projection() -> Op:
    def route(x, w):
        weights, chosen = (x @ w).softmax(-1).topk(2)
        return weights / weights.sum(-1, keepdim=True), chosen

    return op(route, lambda x, w: sorted_routing(x @ w), Input(ROWS, 16), Input(16, 8))
