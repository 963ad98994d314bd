"""Shows the faults that `experiments.liger` reports, with plain calls and no check.

python -m experiments.liger_faults
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from experiments.liger import load_liger


def gradient(fn: Callable[[Tensor], Tensor], at: Tensor) -> Tensor:
    leaf = at.clone().requires_grad_()
    return torch.autograd.grad(fn(leaf), leaf)[0]


def error(got: Tensor, truth: Tensor) -> str:
    return f"{(got.double() - truth).norm() / truth.norm():.3%}"


def transposed_logits(liger: Any) -> None:
    """The wrapper copies them, the copy asks for no gradient, and so the kernel writes none."""
    logits, labels = torch.randn(8, 50), torch.randint(50, (8,))
    truth = gradient(lambda x: F.cross_entropy(x, labels), logits.double())
    for name, given in (("contiguous", logits), ("transposed", logits.T.contiguous().T)):
        got = gradient(lambda x: liger.liger_cross_entropy(x, labels), given)
        print(f"cross entropy, {name} logits: gradient off by {error(got, truth)}")
        print(f"  it is the logits themselves: {torch.equal(got, logits)}")


def frozen_hidden_states(liger: Any) -> None:
    """Whether the weight gets a gradient is decided by whether the input asks for one."""
    weight, labels = torch.randn(50, 16), torch.randint(50, (8,))
    for is_frozen in (False, True):
        x = torch.randn(8, 16, requires_grad=not is_frozen)
        leaf = weight.clone().requires_grad_()
        liger.liger_fused_linear_cross_entropy(x, leaf, labels).backward()
        truth = gradient(lambda w, x=x: F.cross_entropy(x.double() @ w.T, labels), weight.double())
        found = "None" if leaf.grad is None else f"off by {error(leaf.grad, truth)}"
        print(f"fused linear cross entropy, {is_frozen=}: weight's gradient is {found}")


def group_norm_in_fp16(liger: Any) -> None:
    """The gradients of the weight and the bias are cast to bf16 for any dtype but fp32."""
    x, upstream = torch.randn(2, 1, 64, 30).half()
    weight, bias = torch.randn(2, 64).half()

    def loss(norm: Callable[..., Tensor]) -> Callable[[Tensor], Tensor]:
        return lambda w: (norm(x.to(w.dtype), w, bias.to(w.dtype)) * upstream).sum()

    torchs = loss(lambda x, w, b: F.group_norm(x, 8, w, b, 1e-6))
    ligers = loss(lambda x, w, b: liger.liger_group_norm(x, w, b, 64, 8, 1e-6))
    truth = gradient(torchs, weight.double())
    for name, fn in (("torch", torchs), ("Liger", ligers)):
        got = gradient(fn, weight)
        print(f"group norm in fp16, {name}: weight's gradient off by {error(got, truth)}")
        print(f"  all of its elements are bf16 numbers: {torch.equal(got, got.bfloat16().half())}")


if __name__ == "__main__":
    torch.manual_seed(0)
    functions = load_liger()
    transposed_logits(functions)
    group_norm_in_fp16(functions)
    frozen_hidden_states(functions)
