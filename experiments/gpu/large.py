"""What the check costs at a language model's sizes, and whether it still finds one wrong row."""

import resource
import time

import pytest
import torch
import torch.nn.functional as F

from experiments.catalogue.parts import wide
from pytest_dlbench import CheckFailed, Dim, Input, check

pytestmark = [
    pytest.mark.dlbench(phases="forward"),
    pytest.mark.usefixtures("dl_framework", "dl_precision", "dl_phase"),
]


@pytest.fixture
def checking(dl_device, record_property):
    """`check` on the device in bf16, with its cost recorded."""

    def checking(*args, **kwargs):
        torch.cuda.reset_peak_memory_stats()
        began = time.perf_counter()
        try:
            return check(*args, **kwargs, device=str(dl_device), precision="bf16", seed=1)
        finally:
            record_property("check_seconds", time.perf_counter() - began)
            record_property("peak_on_card", torch.cuda.max_memory_allocated())
            usage = resource.getrusage(resource.RUSAGE_SELF)
            record_property("peak_on_host_so_far", 1024 * usage.ru_maxrss)

    return checking


def logits_and_labels(dl_size):
    rows, vocabulary = Dim("rows", dl_size.pick(8, 8192)), dl_size.pick(64, 128_256)
    return Input(rows, vocabulary), Input(rows, integers=vocabulary)


def losses(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none")


def plain_losses(logits, labels):
    chosen = wide(logits).gather(1, labels[:, None])[:, 0]
    return (wide(logits).logsumexp(1) - chosen).to(logits.dtype)


def test_cross_entropy(checking, dl_size):
    assert checking(losses, *logits_and_labels(dl_size), reference=plain_losses).examples


def test_cross_entropy_that_is_wrong_in_its_last_row(checking, dl_size):
    last = dl_size.pick(7, 8191)

    def wrong(logits, labels):
        is_last = torch.arange(len(labels), device=labels.device) == last
        return losses(logits, labels) * (1 + is_last.to(logits.dtype))

    with pytest.raises(CheckFailed, match="is wrong"):
        checking(wrong, *logits_and_labels(dl_size), reference=plain_losses)


def test_attention(checking, dl_size):
    def plain(q, k, v):
        return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v

    batch, heads, length, width = dl_size.pick((1, 2, 8, 8), (4, 32, 4096, 128))
    each = Input(Dim("batch", batch), Dim("heads", heads), Dim("length", length), width)
    assert checking(F.scaled_dot_product_attention, each, each, each, reference=plain).examples
