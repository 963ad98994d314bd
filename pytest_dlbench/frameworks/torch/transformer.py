"""The zoo's attention heads, positions, SwiGLU and experts in torch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pytest_dlbench import zoo
from pytest_dlbench.zoo.caching import CURRENT, CachedCall


class HeadsModule(nn.Module):
    """Computes a `zoo.Heads`."""

    zoo_kind = "Heads"

    def __init__(self, layer: zoo.Heads) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        layer = self.layer
        query, key, value = _split_heads(layer, x)
        if layer.rope_base:
            tables = _rope_tables(layer.rope_base, query)
            query, key = _rotated(query, *tables), _rotated(key, *tables)
        if CURRENT.call is None:
            y = _attend(query, key, value, None, layer.causal)
        else:
            y = _attend_with_cache(CURRENT.call, query, key, value)
        return y.transpose(1, 2).flatten(2)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, causal: bool
) -> Tensor:
    is_grouped = key.shape[1] != query.shape[1]
    return F.scaled_dot_product_attention(
        query, key, value, visible, is_causal=causal, enable_gqa=is_grouped
    )


def _attend_with_cache(call: CachedCall, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    keys, values = call.buffers[call.next_layer()]
    keys.index_copy_(2, call.chunk.slots, key)
    values.index_copy_(2, call.chunk.slots, value)
    visible = None if call.chunk.visible is None else call.chunk.visible[:, None]
    if call.is_prompt:
        return _attend(query, key, value, visible, causal=visible is None)
    # The heads of a group count as more queries, so that the cache is read once and not repeated.
    grouped = query.reshape(*keys.shape[:2], -1, keys.shape[-1])
    return _attend(grouped, keys, values, visible, causal=False).reshape(query.shape)


def _split_heads(layer: zoo.Heads, x: Tensor) -> list[Tensor]:
    """The queries, keys and values, each as (batch, heads, length, depth)."""
    by_head = x.reshape(*x.shape[:2], -1, layer.depth(x.shape[2]))
    return [part.transpose(1, 2) for part in torch.split(by_head, list(layer.head_counts), 2)]


def _rope_tables(base: float, query: Tensor) -> list[Tensor]:
    """As `zoo.Heads.rope_tables`. The angles are in float64: in fp32 a late one is 1e-4 off."""
    length, depth = query.shape[2:]
    if CURRENT.call is not None:
        return [table[:, None].to(query.dtype) for table in CURRENT.call.chunk.rope[base, depth]]
    steps = torch.arange(0, depth, 2, dtype=torch.float64, device=query.device)
    angles = torch.arange(length, device=query.device)[:, None] * base ** (steps / -depth)
    cos, sin = angles.cos().to(query.dtype), angles.sin().to(query.dtype)
    return [torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([second, first], -1) * sin


def add_positions(x: Tensor, table: Tensor) -> Tensor:
    if CURRENT.call is None:
        return x + table[: x.shape[1]]
    return x + table[CURRENT.call.chunk.positions]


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
