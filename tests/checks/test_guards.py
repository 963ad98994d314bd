"""Memory guards: what a failure says, and what they leave alone. The catalogue has more faults."""

import ctypes

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import _get_current_dispatch_mode

from experiments.catalogue.entry import Entry, op
from experiments.catalogue.parts import custom
from pytest_dlbench import CheckFailed, Dim, Input, check
from pytest_dlbench.adapter import Guarding
from pytest_dlbench.checks import search
from pytest_dlbench.frameworks.torch import memory_watch

LENGTH = Dim("length", 32)
VECTOR = Input(LENGTH)


@pytest.fixture(autouse=True)
def no_shrinking(monkeypatch):
    monkeypatch.setattr(search, "SHRINK_SECONDS", 0)


def in_blocks(tensor):
    """An fp32 vector as a kernel sees it that rounds its length up to blocks of four."""
    floats = ctypes.c_float * (-(-len(tensor) // 4) * 4)
    return np.frombuffer(floats.from_address(tensor.data_ptr()), np.float32)


def failure(fn, *args, **options):
    with pytest.raises(CheckFailed) as failed:
        check(fn, *args, **{"gradients": False, **options})
    return str(failed.value)


def test_a_copy_from_one_guard_zone_to_another_shows():
    def copy(x):
        out, dense = torch.empty(len(x)), x.contiguous()
        in_blocks(out)[:] = in_blocks(dense)
        return out

    assert "writes past the end of output" in failure(copy, VECTOR, reference=torch.clone)


def test_a_write_past_an_input_names_it():
    def clears_the_padding(x):
        in_blocks(x)[len(x) :] = 0
        return x * 2

    message = failure(clears_the_padding, VECTOR, reference=lambda x: x * 2)
    assert "writes past the end of input 0" in message


def test_a_parameter_has_guard_zones_and_gets_its_memory_back():
    layer = torch.nn.LayerNorm(7)
    address = layer.weight.data_ptr()

    def scaled(x):
        padding = in_blocks(layer.weight)[7:].copy()
        is_timed = len(x) == LENGTH.size
        return layer(x) + (0 if is_timed else float(padding[0]) * 0)

    assert "reads outside its tensors" in failure(scaled, Input(LENGTH, 7), reference=layer)
    assert layer.weight.data_ptr() == address


@pytest.mark.skipif(torch.__version__ < "2.7", reason="it is not watched once it may have compiled")
def test_a_fault_at_the_timed_size_alone_is_seen():
    def copy(x):
        if len(x) == LENGTH.size:
            scratch = torch.empty(3)  # Unguarded, it has room to spare, as any small block does.
            in_blocks(scratch)[:] = 0
        return x + 0

    message = failure(copy, VECTOR, reference=torch.clone)
    assert "past the end of a tensor of shape [3] that the call allocates at length=32" in message


def test_allocations_inside_a_custom_operator_are_poisoned():
    @torch.library.custom_op("dlbench_tests::copy_whole_blocks", mutates_args=())
    def copy_whole_blocks(x: torch.Tensor) -> torch.Tensor:
        out = x.new_empty(x.shape)
        out[: len(x) // 4 * 4] = x[: len(x) // 4 * 4]
        return out

    assert "never wrote" in failure(copy_whole_blocks, VECTOR, reference=torch.clone)


def test_an_unwritten_index_that_raises_is_not_excused():
    def first_element(x):
        index = torch.empty(1, dtype=torch.int64)
        if len(x) == LENGTH.size:
            index.zero_()
        return x[index]

    message = failure(first_element, VECTOR, reference=lambda x: x[:1])
    assert "never wrote" in message
    assert "IndexError" in message


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_code_that_cannot_run_between_guard_zones_passes_and_the_record_says_so():
    def sine(x):
        return torch.sin(x, out=x.new_empty(1))

    record = check(sine, VECTOR, reference=torch.sin, gradients=False)
    assert record.left_out == ["it cannot run with guard zones around what it allocates"]


def test_a_view_of_a_weight_or_of_state_may_be_returned():
    class Stateful(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(4))
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            return x * self.weight, self.weight[:2], self.total.add_(x.detach().sum(0))

    assert not check(Stateful(), Input(LENGTH, 4), gradients=False).left_out


def test_a_reused_buffer_passes_if_the_reference_has_one_too():
    def into(buffer):
        return lambda x: buffer.copy_(x)

    check(into(torch.zeros(8)), Input(8), reference=into(torch.zeros(8)), gradients=False)


def test_solvers_of_complex_systems_give_the_same_under_the_watch():
    a = torch.randn(4, 4, dtype=torch.complex64)
    for solve in (torch.linalg.pinv, lambda a: torch.linalg.solve(a, a.conj(), left=False)):
        with memory_watch.TorchMemoryWatch(Guarding(), is_timed_shape=False).allocating():
            watched = solve(a)
        torch.testing.assert_close(watched, solve(a))


def test_a_long_call_does_not_keep_its_buffers_or_forget_an_overrun(monkeypatch):
    monkeypatch.setattr(memory_watch, "_MOST_BYTES_KEPT", 0)
    watch = memory_watch.TorchMemoryWatch(Guarding(), is_timed_shape=False)
    with watch.allocating():
        in_blocks(torch.empty(3))[:] = 0
        for _ in range(3):
            torch.empty(8)
    assert len(watch._zones) == 1
    assert watch.overrun().shape == (3,)


@pytest.mark.parametrize("size", [LENGTH, 32], ids=["Dim", "int"])
def test_compiled_code_is_compiled_no_more_often_and_still_runs(size):
    graphs, calls = [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *args: (calls.append(args[0].shape), graph(*args))[1]

    torch.compiler.reset()
    compiled = torch.compile(lambda x: torch.empty_like(x).copy_(x).sin(), backend=backend)
    record = check(compiled, Input(size), reference=torch.sin)
    assert len(graphs) == 2  # With and without gradients.
    assert not record.left_out
    if size == 32:
        assert len(calls) > record.examples


def test_nothing_is_guarded_while_timing():
    guarded = []

    def sine(x):
        guarded.append(bool(_get_current_dispatch_mode()) or not x.untyped_storage().resizable())
        return x.sin()

    entry = Entry("sine", "", lambda: op(sine, torch.sin, VECTOR), "fp32", "torch", timed=True)
    assert entry.failure(seed=0) is None
    assert not guarded[0]
    assert any(guarded)
    assert not any(guarded[-2:])


def test_an_operator_with_no_fake_kernel_passes_inside_an_autograd_function():
    library = torch.library.Library("dlbench_tests", "FRAGMENT")
    library.define("silu(Tensor x) -> Tensor")
    library.impl("silu", F.silu, "CPU")
    silu = torch.ops.dlbench_tests.silu
    check(custom(silu, torch.ops.aten.silu_backward), VECTOR, reference=F.silu)


def test_an_operator_that_declares_its_write_passes():
    @torch.library.custom_op("dlbench_tests::double_", mutates_args=["x"])
    def double_(x: torch.Tensor) -> None:
        x.mul_(2)

    def doubles(x):
        x *= 2

    record = check(double_, VECTOR, reference=doubles, inplace=[0], gradients=False)
    assert not record.left_out


def test_a_cache_that_holds_the_tensor_whose_address_is_its_key_passes():
    cache = {}

    def kernel(x):
        return cache.setdefault((x.data_ptr(), x._version), (x, x.sin()))[1].clone()

    check(kernel, Input(Dim("rows", 8), Dim("width", 16)), reference=torch.sin, gradients=False)
