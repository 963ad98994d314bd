"""Faults in a result's lifetime and in an operator's registration, each with a correct twin."""

import itertools
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from experiments.catalogue.entry import Catalogue, Op, op, with_twin
from experiments.catalogue.parts import MATRIX, custom
from pytest_dlbench import Input

fault = Catalogue("torch")
correct = Catalogue("torch")
_operator_numbers = itertools.count()


pair = partial(with_twin, fault, correct)


def reused(buffers: dict, values: Tensor, wrong: bool) -> Tensor:
    buffer = buffers.setdefault((values.shape, values.dtype), torch.empty_like(values))
    buffer.data.copy_(values)
    return buffer.detach() if wrong else buffer.clone()


@pair("reused buffer")
def output_in_a_reused_buffer(wrong: bool) -> Op:
    buffers = {}
    sine = custom(lambda x: reused(buffers, x.sin(), wrong), lambda g, x: g * x.cos())
    return op(sine, torch.sin, MATRIX)


@pair("reused buffer")
def gradient_in_a_reused_buffer(wrong: bool) -> Op:
    buffers = {}
    linear = custom(F.linear, lambda g, x, w: (g @ w, reused(buffers, g.mT @ x, wrong)))
    return op(linear, F.linear, Input(32, 64), Input(16, 64))


def registered(kernel: Callable[[Tensor], Tensor], fake: Callable[[Tensor], Tensor]) -> Op:
    """`kernel` computes a sine."""
    name = f"dlbench_catalogue::sine_{next(_operator_numbers)}"
    sine = torch.library.custom_op(name, kernel, mutates_args=(), schema="(Tensor x) -> Tensor")
    sine.register_fake(fake)
    sine.register_autograd(
        lambda ctx, g: g * ctx.saved_tensors[0].cos(),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return op(lambda x: sine(x + 0), torch.sin, MATRIX)


@pair("registration")
def fake_kernel_with_other_strides(wrong: bool) -> Op:
    fake = torch.empty_like if wrong else lambda x: x.new_empty(x.shape)
    return registered(lambda x: x.contiguous().sin(), fake)


@pair("registration")
def fake_kernel_that_drops_a_size_of_one(wrong: bool) -> Op:
    def fake(x: Tensor) -> Tensor:
        return x.new_empty(x.squeeze(0).shape if wrong else x.shape)

    return registered(lambda x: x.contiguous().sin(), fake)


@pair("registration")
def write_that_the_schema_leaves_out(wrong: bool) -> Op:
    def kernel(x: Tensor) -> Tensor:
        # Only a temporary is changed, and by a whole period, so every result stays right.
        turned = x.data.add_(2 * torch.pi) if wrong else x
        return turned.contiguous().sin()

    return registered(kernel, lambda x: x.new_empty(x.shape))


def sine_by(forward: Callable[[Tensor], Tensor]) -> Op:
    return op(custom(forward, lambda g, x: g * x.cos()), torch.sin, MATRIX)


@correct("memory")
def scratch_that_is_partly_written() -> Op:
    def forward(x: Tensor) -> Tensor:
        scratch = x.new_empty(len(x) + 3, x.shape[1] + 5)
        return torch.sin(x, out=scratch[1 : len(x) + 1, : x.shape[1]])

    return sine_by(forward)


@correct("memory")
def out_that_starts_empty() -> Op:
    return sine_by(lambda x: torch.sin(x, out=x.new_empty(0)))


@correct("memory")
def workspace_that_grows() -> Op:
    workspaces = {}

    def forward(x: Tensor) -> Tensor:
        workspace = workspaces.setdefault((x.shape[1], x.dtype), x.new_empty(1))
        return workspace.resize_(x.shape).copy_(x).sin()

    return sine_by(forward)


@correct("memory")
def aligned_view_of_bytes() -> Op:
    def forward(x: Tensor) -> Tensor:
        raw = torch.empty(x.nbytes + 256, dtype=torch.uint8)
        assert raw.data_ptr() % 64 == raw.storage_offset() == 0
        start = -raw.data_ptr() % 256
        return torch.sin(x, out=raw[start : start + x.nbytes].view(x.dtype).view(x.shape))

    return sine_by(forward)
