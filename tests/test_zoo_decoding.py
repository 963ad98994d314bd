"""The zoo's decoders against their cache, held to the NumPy reference of each row alone."""

import numpy as np
import pytest

from pytest_dlbench import DlbenchError, frameworks, zoo
from pytest_dlbench.decoding import CacheSpec, Chunk
from pytest_dlbench.zoo import Chain, Dense, Embedding, Heads, Residual
from pytest_dlbench.zoo.caching import cache_layout

TABLE = Embedding(11, 16)
# Every kind of layer that depends on a token's place, and two caches of different shapes.
DECODER = zoo.Tied(
    TABLE,
    Chain(
        zoo.Positions(7, 16),
        Residual(Chain(Dense(16, 32, 2.0), Heads(4, causal=True, group=2, rope_base=100.0))),
        Residual(Chain(Dense(16, 48, 2.0), Heads(2, causal=True))),
        Residual(zoo.Mixture(zoo.Experts(4, 2, 16, 6))),
    ),
)
TOKENS = np.random.default_rng(0).integers(11, size=(2, 7))
PROMPT = 5


def decoder_in(framework):
    adapter = frameworks.load(framework)
    return adapter, adapter.decoder(adapter.build(DECODER, [(2, PROMPT)]).fn)


@pytest.mark.parametrize(
    ("framework", "mode"),
    [("torch", "eager"), ("tensorflow", "function"), ("tensorflow", "xla"), ("jax", "jit")],
)
def test_cached_logits_are_those_of_each_row_alone(framework, mode):
    adapter, decoder = decoder_in(framework)
    cache = decoder.new_cache(CacheSpec(2, 8, "fp32", "cpu", mode))
    assert cache.nbytes() == 2 * 2 * 8 * (8 + 16) * 4
    # The second time, the cache's later slots hold what the first has left there.
    for padding in np.array([[0, 0], [3, 0]]):
        alone = [
            DECODER.reference([row[None, first:]], DECODER.weights(), False)[0]
            for row, first in zip(TOKENS, padding, strict=True)
        ]
        for start, end in (0, PROMPT), (PROMPT, 6), (6, 7):
            with adapter.no_gradients(), adapter.compiling_quickly():
                got = cache.call_for(Chunk(TOKENS[:, start:end], start, padding))()
            expected = [logits[end - 8] for logits in alone]
            np.testing.assert_allclose(adapter.to_numpy(got), expected, atol=1e-4)


def test_jax_is_given_the_cache_to_overwrite():
    _, decoder = decoder_in("jax")
    cache = decoder.new_cache(CacheSpec(2, 8, "fp32", "cpu", "jit"))
    before = [held for pair in cache._buffers for held in pair]
    cache.call_for(Chunk(TOKENS[:, :1], 3, np.zeros(2, int)))()
    assert [held.is_deleted() for held in before] == [True] * 4


@pytest.mark.parametrize(("capacity", "message"), [(7, "7 slots"), (8, "7 positions")])
def test_a_token_with_no_slot_or_position_is_refused(capacity, message):
    cache = decoder_in("torch")[1].new_cache(CacheSpec(2, capacity, "fp32", "cpu"))
    with pytest.raises(DlbenchError, match=message):
        cache.call_for(Chunk(TOKENS[:, :1], 7, np.zeros(2, int)))


def test_only_causal_attention_may_pass_between_tokens():
    decoders = {name for name, entry in zoo.MODELS.items() if cache_layout(entry.describe())}
    assert decoders == {"gpt2", "llama", "moe"}
    causal = Chain(TABLE, Dense(16, 48), Heads(2, causal=True))
    assert cache_layout(causal)
    assert not cache_layout(Chain(causal, Dense(16, 48), Heads(2)))
    assert not cache_layout(Chain(causal, zoo.Lstm(16, 16)))
