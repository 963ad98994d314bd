"""How the check fares on faults that were reported in public, and on their fixed twins.

    python -m experiments.reported_faults [--seeds N] [--only REGEX]

These are model-written imitations of what each thread says, and not the projects' code. They are
the first ten that a search gave with a silently wrong answer, a stated cause, and a kind of cause
that the check was not designed around. Each test is one that the kernel's author might have written
without knowing of the fault. Do not sharpen a test to raise the score.
"""

import argparse
import itertools
import random
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from experiments.catalogue.entry import Entry, Op, op
from experiments.catalogue.parts import MATRIX, ROWS, WIDTH, attention, custom, wide
from pytest_dlbench import Dim, Input, Offsets
from pytest_dlbench.checks import search

BLOCK = 16
HEAD = Input(Dim("tokens", 64), 32)
SEQUENCES, TOKENS, STATE = Dim("sequences", 4), Dim("tokens", 256), Dim("state", 8)
LOG_DECAYS = Input(TOKENS, low=-0.1, high=0)

Make = Callable[[bool], Op]


@dataclass(frozen=True)
class Report:
    """A public thread, and its imitation. `make` is told whether to include the fault."""

    address: str
    make: Make
    precision: str

    def rejections(self, faulty: bool, seeds: int) -> int:
        make = partial(self.make, faulty)
        entry = Entry(self.make.__name__, "reported", make, self.precision, "torch", timed=True)
        count = 0
        for seed in range(seeds):
            torch.manual_seed(seed)
            count += entry.failure(seed) is not None
        return count


REPORTS: list[Report] = []


def reported(thread: str, precision: str = "fp32") -> Callable[[Make], Make]:
    def register(make: Make) -> Make:
        REPORTS.append(Report(f"https://github.com/{thread}", make, precision))
        return make

    return register


def scores(q: Tensor, k: Tensor) -> Tensor:
    return q @ k.mT / q.shape[-1] ** 0.5


def masked_attention(q: Tensor, k: Tensor, v: Tensor, allowed: Tensor) -> Tensor:
    return scores(q, k).masked_fill(~allowed, -torch.inf).softmax(-1) @ v


def attention_gradients(
    g: Tensor, q: Tensor, k: Tensor, v: Tensor, weights: Tensor, row_sums: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`row_sums` is the output times the upstream gradient, summed over each row."""
    of_scores = weights * (g @ v.mT - row_sums) / q.shape[-1] ** 0.5
    return of_scores @ k, of_scores.mT @ q, weights.mT @ g


def attention_with_two_masks(forward_mask: Tensor, backward_mask: Tensor) -> Callable[..., Tensor]:
    """As in flash attention, the backward pass rebuilds the weights from the forward normalizer."""

    def backward(g, q, k, v):
        masked = scores(q, k).masked_fill(~forward_mask, -torch.inf)
        shifted = scores(q, k) - masked.amax(-1, keepdim=True)
        total = shifted.masked_fill(~forward_mask, -torch.inf).exp().sum(-1, keepdim=True)
        weights = shifted.masked_fill(~backward_mask, -torch.inf).exp() / total
        row_sums = (g * (masked.softmax(-1) @ v)).sum(-1, keepdim=True)
        return attention_gradients(g, q, k, v, weights, row_sums)

    return custom(partial(masked_attention, allowed=forward_mask), backward)


@reported("Dao-AILab/flash-attention/pull/2756")
def backward_does_not_wait(faulty: bool) -> Op:
    """The row sums are read before an earlier kernel has written them, in 0.1 to 1% of launches."""
    scheduler = random.Random(torch.initial_seed())

    def backward(g, q, k, v):
        weights = scores(q, k).softmax(-1)
        row_sums = (g * (weights @ v)).sum(-1, keepdim=True)
        if faulty and scheduler.random() < 0.005:
            row_sums = torch.zeros_like(row_sums)
        return attention_gradients(g, q, k, v, weights, row_sums)

    return op(custom(attention, backward), attention, HEAD, HEAD, HEAD)


@reported("Dao-AILab/flash-attention/issues/2623")
def block_lists_not_transposed(faulty: bool) -> Op:
    """The backward pass needs each key block's query blocks, and gets the forward pass's lists."""

    def kernel(q, k, v):
        positions = torch.arange(len(q))
        causal = positions[:, None] >= positions
        listed = positions[:, None] // BLOCK >= positions // BLOCK
        if faulty:
            listed = listed.mT
        return attention_with_two_masks(causal, causal & listed)(q, k, v)

    def reference(q, k, v):
        return masked_attention(q, k, v, torch.ones(len(q), len(k), dtype=torch.bool).tril())

    return op(kernel, reference, HEAD, HEAD, HEAD)


@reported("Dao-AILab/flash-attention/issues/2424")
def mask_function_not_saved(faulty: bool) -> Op:
    """The autograd wrapper gives the user's mask function to the forward kernel only."""

    def mask(mask_mod, q, k):
        return mask_mod(torch.arange(len(q))[:, None], torch.arange(len(k)))

    def kernel(q, k, v, mask_mod):
        allowed = mask(mask_mod, q, k)
        saved = torch.ones_like(allowed) if faulty else allowed
        return attention_with_two_masks(allowed, saved)(q, k, v)

    def reference(q, k, v, mask_mod):
        return masked_attention(q, k, v, mask(mask_mod, q, k))

    def window(query, key):
        return (query - key).abs() <= 8

    return op(kernel, reference, HEAD, HEAD, HEAD, kwargs={"mask_mod": window})


@reported("pytorch/pytorch/issues/180807", "bf16")
def pointer_of_another_dtype(faulty: bool) -> Op:
    """A kernel that was compiled for a bf16 pointer is launched on an operator's fp32 result."""

    def kernel(x):
        result = wide(x).clone(memory_format=torch.contiguous_format)
        compiled_for = x.dtype if faulty else result.dtype
        result.view(-1).view(compiled_for)[: result.numel()] += 1
        return result

    x = Input(ROWS, WIDTH, grad=False)
    return op(kernel, lambda x: wide(x) + 1, x, output_dtype="fp32")


@reported("linkedin/Liger-Kernel/issues/1373")
def equal_counts_as_less(faulty: bool) -> Op:
    """Total variation distance has a gradient of -1/2, and not 0, where the two sides agree."""

    def distance(p, q):
        return (p - q).abs().sum() / 2 / len(p)

    def backward(g, p, q):
        sign = torch.where(p > q, 1, -1) if faulty else (p - q).sign()
        return g * sign / 2 / len(p), None

    p, q = Input(ROWS, WIDTH, low=0, high=1), Input(ROWS, WIDTH, low=0, high=1, grad=False)
    return op(custom(distance, backward), distance, p, q)


@reported("state-spaces/mamba/issues/716")
def down_sweep_in_the_wrong_order(faulty: bool) -> Op:
    """From a comment there: a parallel scan swaps the operands of its non-commutative operator."""

    def prefixes(decay, x):
        """The product of the decays, and the state, before each step."""
        if len(x) == 1:
            return torch.ones_like(decay), torch.zeros_like(x)
        steps = len(x)
        padding = (0, 0, 0, steps % 2)
        decay, x = F.pad(decay, padding, value=1), F.pad(x, padding)
        left_decay, left_x = decay[::2], x[::2]
        product, state = prefixes(left_decay * decay[1::2], decay[1::2] * left_x + x[1::2])
        right = product * left_x + state if faulty else left_decay * state + left_x
        products = torch.stack([product, product * left_decay], 1).flatten(0, 1)
        return products[:steps], torch.stack([state, right], 1).flatten(0, 1)[:steps]

    def kernel(decay, x):
        return decay * prefixes(decay, x)[1] + x

    def reference(decay, x):
        states = [torch.zeros_like(x[0])]
        for factor, step in zip(decay, x, strict=True):
            states.append(factor * states[-1] + step)
        return torch.stack(states[1:])

    steps = Dim("steps", 64)
    return op(kernel, reference, Input(steps, STATE, low=0, high=1), Input(steps, STATE))


def state_after(log_decays: Tensor, x: Tensor) -> Tensor:
    """What these tokens leave in a decaying state that starts at zero."""
    later = F.pad(log_decays, (0, 1)).flip(0).cumsum(0).flip(0)[1:]
    return later.exp() @ x


@reported("vllm-project/vllm/pull/23279")
def decay_from_the_start_of_the_chunk(faulty: bool) -> Op:
    """A sequence that starts within a chunk has its initial state decayed by earlier tokens too."""

    def final_states(log_decays, x, initial, offsets, chunk):
        states = []
        for first, (start, end) in zip(initial, itertools.pairwise(offsets.tolist()), strict=True):
            decay = log_decays[start - start % chunk : end].sum().exp()
            states.append(decay * first + state_after(log_decays[start:end], x[start:end]))
        return torch.stack(states)

    kernel = partial(final_states, chunk=BLOCK if faulty else 1)
    inputs = LOG_DECAYS, Input(TOKENS, STATE), Input(SEQUENCES, STATE)
    offsets = Offsets(SEQUENCES, TOKENS, min_length=1)
    return op(kernel, partial(final_states, chunk=1), *inputs, offsets)


@reported("sgl-project/sglang/pull/33450")
def one_grid_of_chunks_taken_for_many(faulty: bool) -> Op:
    """States lie on one grid for the batch, and are indexed as if each request had its own."""

    def cached_states(log_decays, x, offsets, per_request):
        """Each request's state after its last whole chunk."""
        bounds, states, chunks = offsets.tolist(), [], 0
        for start, end in itertools.pairwise(bounds):
            whole, rest = divmod(end - start, BLOCK)
            chunks += whole
            first, last = start, end - rest
            if per_request and whole and rest:
                last = chunks * BLOCK
                first = max(bound for bound in bounds if bound < last)
            states.append(state_after(log_decays[first:last], x[first:last]))
        return torch.stack(states)

    kernel = partial(cached_states, per_request=faulty)
    reference = partial(cached_states, per_request=False)
    offsets = Offsets(SEQUENCES, TOKENS, min_length=1)
    return op(kernel, reference, LOG_DECAYS, Input(TOKENS, STATE), offsets)


def random_slopes(x: Tensor) -> Tensor:
    """RReLU's noise: one for a positive value, and a random slope for the others."""
    slopes = 1 / 8 + torch.rand(x.shape, dtype=torch.float32) * (1 / 3 - 1 / 8)
    return torch.where(x > 0, 1, slopes.to(x.dtype))


@reported("pytorch/pytorch/issues/193671")
def saved_before_it_is_written(faulty: bool) -> Op:
    """RReLU saves its noise and then fills it, which only checkpointing or a copying hook shows."""

    def reference(x):
        return x * random_slopes(x)

    def kernel(x):
        noise = torch.empty_like(x)
        result = x * noise
        # Autograd does not see these writes, as it does not see a kernel's.
        noise.data.copy_(random_slopes(x))
        result.data.copy_(x.detach() * noise)
        return result

    return op(kernel if faulty else lambda x: reference(x), reference, MATRIX)


@reported("intel/torch-xpu-ops/issues/5236")
def write_to_a_contiguous_copy(faulty: bool) -> Op:
    """RReLU writes its noise to `noise.contiguous()`, and never copies that back."""

    def rrelu(x, noise, copies):
        slopes = random_slopes(x)
        destination = noise.contiguous() if copies else noise
        destination.copy_(slopes)
        return x * slopes

    kernel, reference = partial(rrelu, copies=faulty), partial(rrelu, copies=False)
    return op(kernel, reference, MATRIX, Input(ROWS, WIDTH, grad=False), inplace=[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", default="", help="a pattern for the imitations' names")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    search.SHRINK_SECONDS = 0  # Shrinking changes the message, never the verdict.
    print(f"{f'Of {options.seeds} seeds':34} caught  twin rejected")
    for report in REPORTS:
        name = report.make.__name__
        if re.search(options.only, name):
            caught = report.rejections(faulty=True, seeds=options.seeds)
            rejected = report.rejections(faulty=False, seeds=options.seeds)
            print(f"{name:34} {caught:6} {rejected:14}  {report.address}", flush=True)


if __name__ == "__main__":
    main()
