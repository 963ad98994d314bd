"""Backward passes in torch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from pytest_dlbench.frameworks.torch import inference


class TorchTape:
    """A forward pass with torch's graph of it."""

    def __init__(
        self,
        run: Callable[[Sequence[torch.Tensor]], dict[str, Any]],
        sources: Sequence[torch.Tensor],
        nested: bool = False,
    ) -> None:
        _import_what_backward_needs()
        self._sources = [source.requires_grad_() for source in sources]
        self._nested = nested
        with torch.enable_grad(), inference.recordable():
            self.outputs = run(sources)
        self.tracked = {
            name for name, output in self.outputs.items() if getattr(output, "requires_grad", False)
        }

    def gradients(self, upstream: Mapping[str, torch.Tensor]) -> Sequence[torch.Tensor | None]:
        # Unlike `backward`, this adds nothing to `.grad`, so no accumulation is timed.
        return torch.autograd.grad(
            [self.outputs[name] for name in upstream],
            self._sources,
            list(upstream.values()),
            allow_unused=True,
            create_graph=self._nested,
        )

    def leaves(self) -> Sequence[Any]:
        return [node.variable for node in self.nodes() if type(node).__name__ == "AccumulateGrad"]

    def nodes(self) -> Iterator[Any]:
        """Each node of the graph, once."""
        pending: list[Any] = [self.outputs[name].grad_fn for name in self.tracked]
        seen = set()
        while pending:
            node = pending.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            yield node
            pending.extend(following for following, _ in node.next_functions)


class _Tap(torch.autograd.Function):
    """Lets two callbacks see and replace a tensor and its gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, on_value: Any, on_gradient: Any) -> Any:
        ctx.on_gradient = on_gradient
        return on_value(tensor)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return ctx.on_gradient(gradients[0]), None, None


tap: Callable[..., torch.Tensor] = _Tap.apply


@cache
def _import_what_backward_needs() -> None:
    """torch imports SymPy in its first backward pass, which is not that benchmark's doing."""
    with torch.enable_grad():
        x = torch.ones(1, requires_grad=True)
        torch.autograd.grad(x * x, x, torch.ones(1))
