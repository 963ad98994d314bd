"""Triton kernels that misuse memory or have one wrong configuration, each with a correct twin.

They are interpreted, whatever `TRITON_INTERPRET` says. The timed sizes are whole blocks, as they
usually are, so that only a drawn size can show a fault in a tail.
"""

from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime.interpreter import InterpretedFunction

from experiments.catalogue.entry import Catalogue, Op, op, with_twin
from experiments.catalogue.parts import custom
from pytest_dlbench import Dim, Input

fault = Catalogue("torch")
correct = Catalogue("torch")
pair = partial(with_twin, fault, correct)

BLOCK = 256
LENGTH = Dim("length", 2 * BLOCK)
VECTOR = Input(LENGTH)


def launch(kernel: InterpretedFunction, out: Tensor, *given: Tensor, wrong: bool) -> Tensor:
    n = given[0].numel()
    dense = [tensor.contiguous() for tensor in given]
    kernel[(triton.cdiv(n, BLOCK),)](out, *dense, n, WRONG=wrong, BLOCK=BLOCK)
    return out


def square(x: Tensor) -> Tensor:
    return x * x


def square_by(forward: Callable[[Tensor], Tensor]) -> Op:
    return op(custom(forward, lambda g, x: 2 * g * x), square, VECTOR)


@InterpretedFunction
def store_kernel(out, x, n, WRONG: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, mask=at < n, other=0.0)
    tl.store(out + at, values * values, mask=at <= n if WRONG else at < n)


@pair("memory")
def store_one_past_the_end(wrong: bool) -> Op:
    return square_by(lambda x: launch(store_kernel, x.new_empty(x.shape), x, wrong=wrong))


@InterpretedFunction
def shifted_kernel(out, x, n, WRONG: tl.constexpr, BLOCK: tl.constexpr):
    # The last block is moved back to end with the tensor, so that it needs no mask.
    at = tl.minimum(tl.program_id(0) * BLOCK, n - BLOCK) + tl.arange(0, BLOCK)
    values = tl.load(x + at, mask=at >= 0, other=0.0)
    tl.store(out + at, values * values, mask=None if WRONG else at >= 0)


@pair("memory")
def store_before_the_start(wrong: bool) -> Op:
    return square_by(lambda x: launch(shifted_kernel, x.new_empty(x.shape), x, wrong=wrong))


@InterpretedFunction
def accumulate_kernel(out, g, x, n, WRONG: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    terms = 2 * tl.load(g + at, mask=at < n, other=0.0) * tl.load(x + at, mask=at < n, other=0.0)
    tl.atomic_add(out + at, terms, mask=None if WRONG else at < n)


@pair("memory")
def atomic_add_past_the_gradient(wrong: bool) -> Op:
    def backward(g: Tensor, x: Tensor) -> Tensor:
        return launch(accumulate_kernel, x.new_zeros(x.shape), g, x, wrong=wrong)

    return op(custom(square, backward), square, VECTOR)


@pair("memory")
def accumulator_that_is_not_zeroed(wrong: bool) -> Op:
    def backward(g: Tensor, x: Tensor) -> Tensor:
        total = x.new_empty(x.shape) if wrong else x.new_zeros(x.shape)
        return launch(accumulate_kernel, total, g, x, wrong=False)

    return op(custom(square, backward), square, VECTOR)


@InterpretedFunction
def dot_kernel(out, x, w, n, WRONG: tl.constexpr, BLOCK: tl.constexpr):
    # One factor is zero past the end, so the other seems to need no mask.
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    weights = tl.load(w + at) if WRONG else tl.load(w + at, mask=at < n, other=0.0)
    tl.atomic_add(out + at * 0, tl.load(x + at, mask=at < n, other=0.0) * weights)


@pair("memory")
def load_past_the_end_times_zero(wrong: bool) -> Op:
    def forward(x: Tensor, w: Tensor) -> Tensor:
        return launch(dot_kernel, x.new_zeros(()), x, w, wrong=wrong)

    return op(custom(forward, lambda g, x, w: (g * w, g * x)), torch.dot, VECTOR, VECTOR)


@InterpretedFunction
def sign_kernel(out, x, n, WRONG: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, mask=at < n, other=0.0)
    signs = (values > 0).to(tl.int32) - (values < 0).to(tl.int32)
    tl.store(out + at, signs, mask=values != 0 if WRONG else at < n)


@pair("memory")
def integers_that_are_left_unwritten(wrong: bool) -> Op:
    def signs(x: Tensor) -> Tensor:
        return launch(sign_kernel, torch.empty(x.shape, dtype=torch.int32), x, wrong=wrong)

    return op(signs, lambda x: x.sign().int(), VECTOR)


def tunable_kernel(out, x, n, FAULT: tl.constexpr, BLOCK: tl.constexpr, STEPS: tl.constexpr):
    tl.static_assert(STEPS <= 4)
    for step in tl.static_range(STEPS):
        at = (tl.program_id(0) * STEPS + step) * BLOCK + tl.arange(0, BLOCK)
        inside = at < n
        if FAULT == "tail" and step > 0:
            inside = at < n // BLOCK * BLOCK
        if FAULT == "step" and step > 0:
            at = at - BLOCK
        values = tl.load(x + at, mask=inside, other=0.0)
        tl.store(out + at, values * values, mask=inside)


def the_first_wins(call: Callable[[], None], quantiles: object) -> list[float]:
    """Takes the place of Triton's timer, which needs a GPU."""
    call()
    return [1.0, 1.0, 1.0]


def autotuned(steps: list[int], **options: object) -> triton.runtime.Autotuner:
    configs = [triton.Config({"BLOCK": BLOCK // count, "STEPS": count}) for count in steps]
    tune = triton.autotune(configs, key=["n"], **{"do_bench": the_first_wins, **options})
    return tune(InterpretedFunction(tunable_kernel))


def square_through(tuner: triton.runtime.Autotuner, kind_of_fault: str) -> Op:
    def forward(x: Tensor) -> Tensor:
        out = x.new_zeros(x.shape)
        tuner[(triton.cdiv(len(x), BLOCK),)](out, x.contiguous(), len(x), FAULT=kind_of_fault)
        return out

    return square_by(forward)


@pair("autotuning")
def configuration_that_is_wrong(wrong: bool) -> Op:
    return square_through(autotuned([1, 2]), "step" if wrong else "")


@pair("autotuning")
def configuration_that_drops_a_tail(wrong: bool) -> Op:
    return square_through(autotuned([1, 2]), "tail" if wrong else "")


@pair("autotuning")
def configuration_that_pruning_should_rule_out(wrong: bool) -> Op:
    def prune(configs: list[triton.Config], arguments: dict, **_: object) -> list[triton.Config]:
        is_whole = wrong or arguments["n"] % BLOCK == 0
        return [config for config in configs if is_whole or config.kwargs["STEPS"] == 1]

    # The configuration that wins at the timed shape takes whole blocks only.
    tuner = autotuned([2, 1], prune_configs_by={"early_config_prune": prune})
    return square_through(tuner, "tail")
