"""Backward passes in torch."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch


class TorchTape:
    def __init__(self, nested: bool) -> None:
        self._nested = nested

    def tracks(self, tensor: torch.Tensor) -> bool:
        return tensor.requires_grad

    def gradients(
        self,
        outputs: Sequence[torch.Tensor],
        sources: Sequence[torch.Tensor],
        upstream: Sequence[torch.Tensor],
    ) -> Sequence[torch.Tensor | None]:
        # Unlike `backward`, this adds nothing to `.grad`, so no accumulation is timed.
        return torch.autograd.grad(
            outputs, sources, upstream, allow_unused=True, create_graph=self._nested
        )

    def leaves(self, outputs: Sequence[torch.Tensor]) -> Sequence[Any]:
        pending: list[Any] = [output.grad_fn for output in outputs]
        seen, found = set(), []
        while pending:
            node = pending.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            if type(node).__name__ == "AccumulateGrad":
                found.append(node.variable)
            pending.extend(following for following, _ in node.next_functions)
        return found


@cache
def load() -> None:
    """torch imports SymPy in its first backward pass, which is not that benchmark's doing."""
    with torch.enable_grad():
        x = torch.ones(1, requires_grad=True)
        torch.autograd.grad(x * x, x, torch.ones(1))
