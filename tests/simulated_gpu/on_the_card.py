"""Tests that run in a process with the simulated card. `test_in_one_process.py` starts it."""

import os

import pytest
import torch
import torch.nn.functional as F

from pytest_dlbench import CheckFailed, Dim, Input, check, frameworks
from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.benchmark.run import run
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subjects.call import CallSubject
from pytest_dlbench.errors import OutOfMemory
from pytest_dlbench.settings import Cell
from tests.simulated_gpu.card import CARD
from tests.simulated_gpu.operators import device

X = Input(Dim("rows", 8), Dim("width", 16))
FORWARD = {"device": "cuda0", "gradients": False, "seed": 1}
ON_CARD = pytest.mark.dlbench(devices="cuda", phases="forward")


def test_its_tensors_neither_mix_with_the_hosts_nor_become_arrays():
    x = torch.ones(4, device=device())
    with pytest.raises(RuntimeError, match="on the same device"):
        x + torch.ones(4)
    with pytest.raises(TypeError, match="to host memory first"):
        x.numpy()


def test_it_counts_transfers_and_waits():
    before = CARD.bytes_to_card, CARD.bytes_to_host, CARD.waits
    x = torch.ones(4).to(device())
    x[x > 0].cpu()
    assert (CARD.bytes_to_card, CARD.bytes_to_host) == (before[0] + 16, before[1] + 16)
    assert CARD.waits == before[2] + 3


def test_work_on_another_stream_is_not_there_before_a_wait():
    x = torch.ones(4, device=device())
    with torch.cuda.stream(torch.cuda.Stream()):
        y = x * 2
    early = y.tolist()
    torch.cuda.synchronize()
    assert (early, y.tolist()) == ([0] * 4, [2] * 4)


def test_a_kernel_that_finishes_on_a_stream_of_its_own_is_right():
    def doubled(x):
        with CARD.unseen_stream():
            return x * 2

    assert check(doubled, X, reference=lambda x: x + x, **FORWARD).examples


def test_a_large_tensor_is_checked_where_it_is():
    """Without the small drawn examples, which `experiments.transfers` counts too."""
    x = Input(Dim("rows", 2**9), Dim("width", 2**16))
    cell = Cell("torch", "cuda0", "fp32", "backward")
    settings = BenchmarkSettings(
        frameworks.load("torch"), cell, ["backward"], 1, timed=False, full_check=False
    )
    before = CARD.bytes_to_host
    result = run(CallSubject(Call(F.silu, [x], reference=lambda x: x * x.sigmoid())), settings)
    assert "every element" in result.check.compared[0]
    assert CARD.bytes_to_host - before < 0.01 * 4 * 2**25


def test_finite_differences_take_no_more_of_a_large_tensor_than_on_a_cpu():
    x = Input(Dim("rows", 2**12), Dim("width", 2**11))
    before = CARD.bytes_to_host
    check(torch.sin, x, device="cuda0", seed=1)
    assert CARD.bytes_to_host - before < 2**26


def test_a_wrong_kernel_is_caught():
    with pytest.raises(CheckFailed, match="is wrong"):
        check(lambda x: x.sin() * 1.01, X, reference=torch.sin, **FORWARD)


def test_a_full_card_is_named(monkeypatch):
    monkeypatch.setattr(CARD, "capacity", CARD.allocated + 1000)
    with pytest.raises(OutOfMemory, match="on cuda0"):
        check(torch.sin, Input(64, 64), **FORWARD)


def test_a_worker_gives_back_what_its_check_used_before_it_waits_for_turns():
    cached = []

    def next_turn(block):
        cached.append(CARD.reserved - CARD.allocated)
        return not block

    cell = Cell("torch", "cuda0", "fp32", "forward")
    settings = BenchmarkSettings(
        frameworks.load("torch"), cell, ["forward"], 1, next_turn=next_turn
    )
    run(CallSubject(Call(torch.sin, [X])), settings)
    assert cached[0] == 0


@ON_CARD
def test_tf32_is_off_in_triton(dlbench):

    def kernel(x):
        assert os.environ["TRITON_F32_DEFAULT"] == "ieee"
        return x.sin()

    pytest.importorskip("triton")
    dlbench(kernel, X)
    assert CARD.reserved > CARD.allocated


def test_the_benchmark_before_this_test_has_left_nothing_cached():
    assert CARD.reserved == CARD.allocated


class ShortModel(torch.nn.Module):
    """It does not say how many positions it has. Its cache is wrong at one length, if any."""

    def __init__(self, positions, wrong_at=None):
        super().__init__()
        self.tokens, self.places = torch.nn.Embedding(16, 16), torch.nn.Embedding(positions, 16)
        self.wrong_at = wrong_at

    def forward(self, tokens, past_key_values=None, use_cache=True):
        earlier = [] if past_key_values is None else [past_key_values]
        start = sum(one.shape[1] for one in earlier)
        places = torch.arange(start, start + tokens.shape[1], device=tokens.device)
        seen = torch.cat([*earlier, self.tokens(tokens) + self.places(places)], 1)
        cache = 2 * seen if seen.shape[1] == self.wrong_at else seen
        return {"logits": seen.cumsum(1)[:, start:], "past_key_values": cache}


def check_decoding(model):
    tokens = Input(2, Dim("length", 24), integers=16)
    return check(model, tokens, phases="decode", device="cuda0", seed=1)


def test_decoding_takes_no_step_that_a_model_may_refuse():
    assert check_decoding(ShortModel(25)).examples


@pytest.mark.parametrize(("positions", "wrong_at"), [(25, 24), (32, 25)])
def test_a_cache_that_is_wrong_at_the_timed_length_is_caught(positions, wrong_at):
    with pytest.raises(CheckFailed, match="cached decoding differs"):
        check_decoding(ShortModel(positions, wrong_at))
