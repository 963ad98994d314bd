"""A small decoder that is called as transformers' are, and that can be given one fault.

It has no import from `tests`, so it can be copied into a project.
"""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, WIDTH, HEADS = 50, 16, 2


class KeyValueCache:
    def __init__(self):
        self.layers = {}

    def get_seq_length(self):
        return self.layers[0][0].shape[2] if self.layers else 0

    def update(self, index, key, value):
        if index in self.layers:
            pairs = zip(self.layers[index], (key, value), strict=True)
            key, value = (torch.cat(pair, 2) for pair in pairs)
        self.layers[index] = key, value
        return key, value


def rotated(x, positions):
    half = x.shape[-1] // 2
    angles = positions[:, None, :, None] * 100.0 ** -(torch.arange(half).double() / half)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


class Attention(nn.Module):
    """`fault` is there while `when(dtype, slots)` holds."""

    def __init__(self, index):
        super().__init__()
        self.index = index
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.fault = None
        self.when = lambda dtype, slots: True

    def forward(self, x, positions, mask, cache):
        count = x.shape[1]
        is_on = cache is not None and self.when(x.dtype, mask.shape[1])
        fault = self.fault if is_on else None
        query, key, value = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if fault == "position" and count == 1:
            positions = positions + 1
        query, key = rotated(query, positions), rotated(key, positions)
        if fault == "keys":
            key = key * 1.03
        if cache is not None:
            key, value = cache.update(self.index, key, value)
        if fault == "stale" and count == 1 and value.shape[2] > 1:
            value = torch.cat([value[:, :, :-1], value[:, :, -2:-1]], 2)
        if fault == "rows" and count == 1:
            value = value[:1].expand_as(value)
        if fault == "padding":
            mask = torch.ones_like(mask)
        slots = torch.arange(mask.shape[1])
        own = slots[-count:, None]
        allowed = ((slots <= own) & mask[:, None, None].bool()) | (slots == own)
        y = F.scaled_dot_product_attention(query, key, value, allowed)
        return self.out(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attention = Attention(index)
        self.mlp = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, positions, mask, cache):
        x = x + self.attention(self.norm(x), positions, mask, cache)
        return x + self.mlp(x.tanh())


class CausalModel(nn.Module):
    """Its weights are as faint as those of a small model of transformers."""

    def __init__(self, fault=None, when=None):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList([Block(0), Block(1)])
        self.head = nn.Linear(WIDTH, VOCABULARY)
        for block in self.blocks:
            nn.init.normal_(block.attention.qkv.weight, std=0.02)
        attention = self.blocks[1].attention
        attention.fault = fault
        attention.when = when or attention.when

    def forward(
        self,
        input_ids,
        attention_mask=None,
        position_ids=None,
        past_key_values=None,
        use_cache=False,
    ):
        cache = past_key_values or (KeyValueCache() if use_cache else None)
        start = cache.get_seq_length() if cache else 0
        end = start + input_ids.shape[1]
        if position_ids is None:
            position_ids = torch.arange(start, end)[None]
        if attention_mask is None:
            attention_mask = torch.ones(len(input_ids), end)
        x = self.embedding(input_ids)
        for block in self.blocks:
            x = block(x, position_ids, attention_mask, cache)
        return SimpleNamespace(logits=self.head(x), past_key_values=cache)
