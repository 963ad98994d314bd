"""The zoo's attention heads, SwiGLU and experts in torch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pytest_dlbench import zoo


class HeadsModule(nn.Module):
    """Computes a `zoo.Heads`."""

    zoo_kind = "Heads"

    def __init__(self, layer: zoo.Heads) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        layer = self.layer
        query, key, value = split_heads(layer, x)
        if layer.rope_base:
            positions = torch.arange(x.shape[1], device=x.device)
            tables = rope_tables(layer.rope_base, positions, query)
            query, key = rotated(query, *tables), rotated(key, *tables)
        y = F.scaled_dot_product_attention(
            query, key, value, is_causal=layer.causal, enable_gqa=layer.group > 1
        )
        return y.transpose(1, 2).flatten(2)


def split_heads(layer: zoo.Heads, x: Tensor) -> list[Tensor]:
    """The queries, keys and values, each as (batch, heads, length, depth)."""
    by_head = x.reshape(*x.shape[:2], -1, layer.depth(x.shape[2]))
    return [part.transpose(1, 2) for part in torch.split(by_head, list(layer.head_counts), 2)]


def rope_tables(base: float, positions: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """As `zoo.Heads.rope_tables`. The angles are in float64: in fp32 a late one is 1e-4 off."""
    depth = like.shape[-1]
    steps = torch.arange(0, depth, 2, dtype=torch.float64, device=like.device)
    angles = positions[..., None] * base ** (steps / -depth)
    cos, sin = angles.cos().to(like.dtype), angles.sin().to(like.dtype)
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([second, first], -1) * sin


def swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


class ExpertsModule(nn.Module):
    """Computes a `zoo.Experts`: sorts the tokens by expert, and runs each expert on its own."""

    zoo_kind = "Experts"

    def __init__(self, layer: zoo.Experts) -> None:
        super().__init__()
        self.layer = layer
        self.up = nn.Parameter(torch.empty(layer.count, 2 * layer.hidden, layer.width))
        self.down = nn.Parameter(torch.empty(layer.count, layer.width, layer.hidden))

    def forward(self, x: Tensor, scores: Tensor) -> Tensor:
        best, chosen = scores.topk(self.layer.active)
        tokens = x.reshape(-1, self.layer.width)
        run = self._outputs
        if torch.compiler.is_compiling():
            # Each expert's number of tokens depends on the data, and would be compiled for anew.
            run = torch.compiler.disable(run)  # type: ignore[no-untyped-call]
        outputs = run(tokens, chosen.flatten())
        by_choice = outputs.reshape(*chosen.shape, self.layer.width)
        return (by_choice * best.softmax(-1)[..., None]).sum(-2)

    def _outputs(self, tokens: Tensor, chosen: Tensor) -> Tensor:
        """For each choice of each token, what that expert makes of the token."""
        order = chosen.argsort()
        counts = chosen.bincount(minlength=self.layer.count).tolist()
        groups = torch.split(tokens[order // self.layer.active], counts)
        outputs = [
            F.linear(swiglu(F.linear(group, up)), down)
            for group, up, down in zip(groups, self.up.unbind(), self.down.unbind(), strict=True)
            if len(group)
        ]
        return torch.cat(outputs)[order.argsort()]
