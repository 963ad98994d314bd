"""Dim arithmetic, integer ranges, distinct values and offsets."""

import itertools
import re

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
import torch.nn.functional as F

from pytest_dlbench import CheckFailed, Dim, DlbenchError, Input, Offsets, check, frameworks
from pytest_dlbench.checks import Arguments
from pytest_dlbench.dims import size_at

KV, GROUP, LENGTH = Dim("kv", 4), Dim("group", 3), Dim("length", 40)
SEQS, TOKENS, SLOTS = Dim("seqs", 6), Dim("tokens", 50), Dim("slots", 64)


def failure(*args, seed=0, **options):
    with pytest.raises(CheckFailed) as failed:
        check(*args, seed=seed, **options)
    return str(failed.value)


def seen_by_the_kernel(*inputs):
    seen = []

    def kernel(*tensors):
        seen.append([tensor.clone() for tensor in tensors])
        return tensors[0] * 2

    check(kernel, *inputs, reference=lambda x, *_: x + x, gradients=False, seed=0)
    return seen


def test_arithmetic_follows_the_drawn_sizes():
    sizes = {"kv": 5, "group": 2}
    found = [KV + 1, 1 + KV, KV - GROUP, 9 - KV, 2 * KV * GROUP, (KV + 1) // GROUP, 20 // KV]
    assert [size_at(size, sizes) for size in found] == [6, 6, 3, 4, 20, 3, 4]
    assert (KV * GROUP).size == 12


def test_no_drawn_axis_is_empty():
    seen = seen_by_the_kernel(Input(LENGTH - KV, LENGTH // 8), Input(KV, LENGTH))
    assert all(x.shape == (y.shape[1] - len(y), y.shape[1] // 8) and x.numel() for x, y in seen)
    assert any(x.shape == (7, 1) for x, _ in seen)


def test_grouped_heads_that_are_interleaved_the_wrong_way_are_caught():
    def attention(expand):
        return lambda q, k: q @ expand(k, len(q) // len(k)).mT

    inputs = Input(KV * GROUP, LENGTH, 8), Input(KV, LENGTH, 8)
    right = attention(lambda k, group: k.repeat_interleave(group, 0))
    wrong = attention(lambda k, group: k.repeat(group, 1, 1))
    assert "at kv=2, group=2, length=1" in failure(wrong, *inputs, reference=right)
    assert check(lambda q, k: right(q, k), *inputs, reference=right).power < 1e-3


def test_integers_cover_their_range_and_no_more():
    seen = seen_by_the_kernel(Input(3), Input(TOKENS, integers=128, low=-128, dtype="int8"))
    values = torch.cat([integers for _, integers in seen])
    assert (values.min(), values.max(), values.dtype) == (-128, 127, torch.int8)


def test_distinct_values_never_repeat_and_may_fill_their_range():
    slots = Input(SEQS, KV, integers=SLOTS, low=1, distinct=True)
    seen = seen_by_the_kernel(Input(SLOTS), slots)
    assert all(
        s.unique().numel() == s.numel() and 1 <= s.min() <= s.max() < len(x) for x, s in seen
    )
    assert any(s.numel() == len(x) - 1 > 1 for x, s in seen)


def store(cache, keys, slots):
    for key, slot in zip(keys.flip(0), slots.flip(0), strict=True):
        cache[slot] = key


def test_a_store_that_fails_only_on_repeats_is_told_to_declare_them_distinct():
    def reference(cache, keys, slots):
        cache[slots] = keys

    options = {"reference": reference, "inplace": [0], "gradients": False}
    inputs = Input(SLOTS, 4), Input(TOKENS, 4)
    message = failure(store, *inputs, Input(TOKENS, integers=SLOTS), **options)
    assert "no value of input 2 repeats" in message
    check(store, *inputs, Input(TOKENS, integers=SLOTS, distinct=True), **options)


def test_a_fault_that_is_not_about_repeats_gets_no_such_advice():
    inputs = Input(TOKENS, integers=SLOTS), Input(SLOTS, 4)
    assert "distinct" not in failure(lambda i, t: 2 * t[i], *inputs, reference=F.embedding)


def test_offsets_are_timed_even_and_drawn_empty_and_uneven():
    offsets = Offsets(SEQS, TOKENS)
    seen = seen_by_the_kernel(Input(TOKENS), offsets, Offsets(SEQS, TOKENS))
    assert seen[0][1].tolist() == [0, 8, 16, 25, 33, 41, 50]
    assert all(
        a.equal(b) and (a[0], a[-1], a.dtype) == (0, len(x), torch.int32) for x, a, b in seen
    )
    lengths = [offsets.diff().tolist() for _, offsets, _ in seen]
    assert min(map(min, lengths)) == 0
    for at in (0, -1):
        assert any(len(some) > 2 and some[at] == 0 for some in lengths)
        assert any(len(some) > 2 and some[at] == sum(some) > 20 for some in lengths)


def test_segments_keep_their_least_length():
    seen = seen_by_the_kernel(Input(TOKENS), Offsets(SEQS, TOKENS, min_length=3))
    assert min(int(offsets.diff().min()) for _, offsets in seen) == 3


@pytest.mark.parametrize("seed", range(3))
def test_a_failure_is_shrunk_to_the_simplest_segments(seed):
    def means(least):
        def kernel(x, offsets):
            pairs = itertools.pairwise(offsets.tolist())
            return torch.stack([x[a:b].sum(0) / max(b - a, least) for a, b in pairs])

        return kernel

    message = failure(
        means(0), Input(TOKENS, 2), Offsets(SEQS, TOKENS), reference=means(1), seed=seed
    )
    assert re.search(r"at tokens=1, seqs=2 \(fp32, segments of (0 and 1|1 and 0) tokens\)", message)


@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        (lambda: Input(KV - 4), "its size kv - 4 is 0"),
        (lambda: Input(SLOTS, integers=TOKENS, distinct=True), "64 distinct integers.*only 50"),
        (lambda: Input(3, integers=5, low=5), "no integer from 5 up is below 5"),
        (lambda: Input(3, integers=Dim("v", 9, max=300), dtype="int8"), "below 300, the max of v"),
        (lambda: Input(3, integers=200, dtype="int8"), "int8 cannot hold all integers below 200"),
        (lambda: Input(3, integers=9, low=-1, dtype="uint8"), "an int that uint8 can hold"),
        (lambda: Input(3, integers=9, low=0.5), "give an int"),
        (lambda: Input(3, integers=9, high=5), "integers=HIGH, low=LOW"),
        (lambda: Input(3, distinct=True), "needs integers="),
        (lambda: Offsets(SEQS, TOKENS, min_length=9), "need 54 in all, and the total is 50"),
        (lambda: Offsets(0, 5), "at least 1"),
        (lambda: KV / 2, "with // and not"),
        (lambda: KV % 2, "Write a - a // b"),
        (lambda: check(torch.clone, Input(3, low=1.01, high=1.02, dtype="fp8_e4m3")), "no value"),
        (lambda: check(torch.clone, Input(3, low=500, dtype="fp8_e4m3")), "no value"),
        (lambda: KV * 1.5, "got 1.5"),
        (lambda: KV // (GROUP - 3), "divides by zero"),
        (lambda: check(torch.sin, KV + 1), r"Derived\(int, DIM\)"),
    ],
)
def test_an_impossible_declaration_is_refused_with_its_cause(declare, cause):
    with pytest.raises(DlbenchError, match=cause):
        declare()


@hypothesis.settings(derandomize=True, max_examples=100, deadline=None)
@hypothesis.given(st.data())
def test_any_sizes_are_moved_to_possible_ones(data):
    inputs = [
        Input(SEQS, KV, integers=SLOTS, distinct=True),
        Offsets(SEQS, TOKENS, min_length=2),
        Input(TOKENS - KV * 2),
    ]
    arguments = Arguments(frameworks.load("torch"), inputs, {})
    sizes = {dim.name: data.draw(st.integers(1, dim.size)) for dim in arguments.dims}
    moved = arguments.possible(sizes)
    assert moved["seqs"] * moved["kv"] <= moved["slots"] <= 64
    assert max(2 * moved["seqs"], 2 * moved["kv"] + 1) <= moved["tokens"] <= 50
    assert (moved["seqs"], moved["kv"]) == (sizes["seqs"], sizes["kv"])
    assert arguments.possible(moved) == moved
