"""Triton kernels that the check has to pass, and others that it has to catch."""

import pytest
import torch
import triton
import triton.language as tl

from pytest_dlbench import CheckFailed, Dim, Input, check

BLOCK = 256
# In elements. No allocation is this far from another, so a store there is an illegal address.
FAR_AWAY = 2**44

pytestmark = [
    pytest.mark.dlbench(phases="forward"),
    pytest.mark.usefixtures("dl_framework", "dl_phase"),
]


@triton.jit
def square_kernel(x, out, n, extra, tail_offset, BLOCK: tl.constexpr):
    at = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
    values = tl.load(x + at, mask=at < n, other=0.0)
    tl.store(out + tl.where(at < n, at, at + tail_offset), values * values, mask=at < n + extra)


def square(x, extra=0, tail_offset=0):
    """It stores `extra` elements too many, wherever the last block has room for them."""
    x = x.contiguous()
    out = torch.empty_like(x)
    grid = (triton.cdiv(x.numel(), BLOCK),)
    square_kernel[grid](x, out, x.numel(), extra, tail_offset, BLOCK=BLOCK)
    return out


@triton.autotune(
    [triton.Config({"SIDE": side}) for side in (32, 64)],
    key=["m", "n", "k"],
    do_bench=None if torch.cuda.is_available() else lambda call, **_: [1.0] * 3,
)
@triton.jit
def matmul_kernel(a, b, out, m, n, k, STEPS: tl.constexpr, SIDE: tl.constexpr):
    rows = tl.program_id(0) * SIDE + tl.arange(0, SIDE)[:, None]
    columns = tl.program_id(1) * SIDE + tl.arange(0, SIDE)[None, :]
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for step in range(STEPS):
        across, down = step * 32 + tl.arange(0, 32)[None, :], step * 32 + tl.arange(0, 32)[:, None]
        left = tl.load(a + rows * k + across, mask=(rows < m) & (across < k), other=0.0)
        right = tl.load(b + down * n + columns, mask=(down < k) & (columns < n), other=0.0)
        total += tl.dot(left, right)
    tl.store(out + rows * n + columns, total, mask=(rows < m) & (columns < n))


def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty(m, n)

    def grid(options):
        return triton.cdiv(m, options["SIDE"]), triton.cdiv(n, options["SIDE"])

    matmul_kernel[grid](a.contiguous(), b.contiguous(), out, m, n, k, STEPS=triton.cdiv(k, 32))
    return out


def check_square(device, **faults):
    x = Input(Dim("length", 4 * BLOCK))
    return check(lambda x: square(x, **faults), x, reference=torch.square, **on(device))


def on(device):
    return {"device": str(device), "gradients": False, "seed": 1}


@pytest.mark.dlbench(precisions=["tf32", "fp32"])
def test_a_plain_dot_is_right_at_each_precision(dlbench, dl_size):
    """fp32 comes second, and must not get the kernel that was compiled for TF32."""
    side = dl_size.pick(32, 2048)
    dlbench(matmul, Input(Dim("m", side), side), Input(side, side), reference=torch.matmul)


def test_a_tail_that_is_never_written(dl_device, dl_precision):
    with pytest.raises(CheckFailed, match="never wrote"):
        check_square(dl_device, extra=-1)


def test_a_store_one_past_the_end(dl_device, dl_precision):
    with pytest.raises(CheckFailed, match="writes past the end"):
        check_square(dl_device, extra=1)


def test_a_store_to_an_illegal_address(dl_device, dl_precision, is_rehearsal):
    if is_rehearsal:
        pytest.skip("on the CPU it would end the process")
    with pytest.raises(CheckFailed, match=r"the call lost the GPU at length=\d+"):
        check_square(dl_device, extra=1, tail_offset=FAR_AWAY)


def test_the_run_goes_on(dlbench, dl_size):
    dlbench(square, Input(Dim("length", dl_size.pick(BLOCK, 2**24))), reference=torch.square)
