"""The references, in NumPy. They share no code with any framework's version."""

from itertools import pairwise

import numpy as np
from scipy import special


def rope(x, table):
    """Element i of each half of a head makes a complex number, which is turned by an angle."""
    cos, sin = table
    real, imaginary = np.split(x, 2, axis=-1)
    return np.concatenate([real * cos - imaginary * sin, imaginary * cos + real * sin], axis=-1)


def swiglu(gate, up):
    return gate * special.expit(gate) * up


def _attention(q, k, v, causal=False):
    """Of one sequence, as (length, heads, depth). Neighbouring query heads share a key head."""
    group = q.shape[1] // k.shape[1]
    out = np.empty_like(q)
    for head in range(q.shape[1]):
        scores = q[:, head] @ k[:, head // group].T * q.shape[2] ** -0.5
        if causal:
            scores = np.where(np.tri(len(q), dtype=bool), scores, -np.inf)
        out[:, head] = special.softmax(scores, axis=1) @ v[:, head // group]
    return out


def grouped_attention(q, k, v, causal):
    return np.stack([_attention(*sequence, causal) for sequence in zip(q, k, v, strict=True)])


def varlen_attention(q, k, v, offsets, longest):
    segments = [slice(start, end) for start, end in pairwise(offsets) if start < end]
    return np.concatenate([_attention(q[rows], k[rows], v[rows]) for rows in segments])


def paged_attention(q, keys, values, table, lengths):
    outputs = []
    for query, pages, length in zip(q, table, lengths, strict=True):
        k = np.concatenate(keys[pages])[:length]
        v = np.concatenate(values[pages])[:length]
        outputs.append(_attention(query[None], k, v))
    return np.concatenate(outputs)


def linear_cross_entropy(x, weight, labels):
    kept = labels >= 0
    log_probabilities = special.log_softmax(x[kept] @ weight.T, axis=1)
    return -np.take_along_axis(log_probabilities, labels[kept, None], axis=1).mean()


def routed_experts(x, logits, weights, k):
    chosen = np.argsort(-logits, axis=1, kind="stable")[:, :k]
    gates = special.softmax(np.take_along_axis(logits, chosen, axis=1), axis=1)
    out = np.zeros((len(x), weights.shape[2]), x.dtype)
    for expert, weight in enumerate(weights):
        tokens, ranks = np.nonzero(chosen == expert)
        out[tokens] += gates[tokens, ranks, None] * (x[tokens] @ weight)
    return out


def int8_product(a, b):
    """float64 holds these sums exactly, and NumPy multiplies it far faster than integers."""
    return (a.astype(np.float64) @ b.astype(np.float64).T).astype(np.int32)


def scaled_product(a, b, a_scales, b_scales):
    """A row's scales apply to equal blocks of it."""
    block = a.shape[1] // a_scales.shape[1]
    return (a * a_scales.repeat(block, axis=1)) @ (b * b_scales.repeat(block, axis=1)).T
