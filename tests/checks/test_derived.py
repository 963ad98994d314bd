import pytest
import torch

from experiments.catalogue.as_large import as_large
from pytest_dlbench import CheckFailed, Derived, Dim, DlbenchError, Input, Offsets, check

ROWS, WIDTH = Dim("rows", 48), Dim("width", 32)
X = Input(ROWS, WIDTH)


def table(rows, width):
    return torch.arange(rows * width).view(rows, width).cos()


def test_a_table_follows_the_sizes_and_keeps_its_dtype():
    seen = set()

    def kernel(x, angles):
        seen.add((angles.shape == x.shape, angles.dtype, angles.requires_grad))
        return (x * angles).to(x.dtype)

    passed = check(kernel, X, Derived(table, ROWS, WIDTH), reference=torch.mul, precision="bf16")
    assert seen == {(True, torch.float32, False)}
    assert passed.gradients == ["input 0"]


def test_it_is_differentiated_on_request():
    arguments = X, Derived(table, ROWS, WIDTH, grad=True)
    with pytest.raises(CheckFailed, match="gradient of input 1 is missing"):
        check(lambda x, t: x * t.detach(), *arguments, reference=torch.mul)


@pytest.mark.parametrize("large", [False, True])
def test_one_input_has_the_same_values_in_each_derived_and_as_an_argument(large):
    agree = []

    def kernel(x, doubled, negated):
        agree.append(doubled.equal(2 * x) and negated.equal(-x))
        return x + doubled

    arguments = X, Derived(lambda x: 2 * x, X), Derived(torch.neg, X)
    with as_large() if large else torch.enable_grad():
        check(kernel, *arguments, reference=lambda x, doubled, _: doubled + x)
    assert len(agree) > 20
    assert all(agree)


def test_packed_weights_get_every_regime_and_keep_their_layout():
    seen = []

    def pack(w):
        return {"values": w.T.contiguous().T, "peak": float(w.abs().max())}

    def kernel(packed):
        assert packed["values"].T.is_contiguous()
        seen.append(packed["peak"] / (float(packed["values"].abs().max()) or 1))
        return packed["values"].clamp(max=100)

    with pytest.raises(CheckFailed, match="times larger"):
        check(kernel, Derived(pack, X), reference=lambda packed: packed["values"])
    assert set(seen) <= {0, 1}


def test_a_plain_value_follows_the_drawn_segments():
    offsets = Offsets(Dim("seqs", 4), ROWS)

    def kernel(x, offsets, longest):
        assert longest == offsets.diff().max()
        return x.sin()

    longest = Derived(lambda offsets: int(offsets.diff().max()), offsets)
    assert check(kernel, X, offsets, longest, reference=lambda x, *_: x.sin()).discarded == 0


def test_a_shape_may_depend_on_the_values():
    kept = Derived(lambda x: x.flatten().gt(1).nonzero()[:, 0], X)
    check(lambda x, at: x.flatten()[at], X, kept, reference=lambda x, at: x.take(at))


def test_a_function_that_raises_discards_a_drawn_size_and_refuses_the_timed_one():
    def pairs(width):
        return torch.ones(width).view(-1, 2).flatten()

    assert check(torch.mul, X, Derived(pairs, WIDTH)).discarded
    with pytest.raises(DlbenchError, match=r"At the timed sizes, Derived\(pairs\) raised Runtime"):
        check(torch.mul, Input(3), Derived(pairs, 3))


def test_a_model_takes_one_too():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))

        def forward(self, x, positions):
            return self.layers(x + positions)

    check(Net(), Input(ROWS, 4), Derived(table, ROWS, 4), model=True)


def test_it_is_made_off_the_clock_and_one_in_inplace_is_new_for_each_call(project):
    source = """
    import itertools
    from pytest_dlbench import Derived

    ROWS = Dim("rows", 8)

    class Cache:
        def __init__(self, rows):
            self.keys = torch.zeros(rows)
            self.used = 0

    @pytest.mark.dlbench(phases="forward")
    def test_it(dlbench):
        made = []
        calls = []

        def make(rows):
            made.append(rows)
            return Cache(rows)

        def kernel(x, cache, steps):
            calls.append((cache.used, float(cache.keys.sum()), next(steps)))
            cache.keys += x
            cache.used += 1
            return 2 * cache.keys

        dlbench(kernel, Input(ROWS), Derived(make, ROWS), Derived(itertools.count), inplace=[1, 2])
        assert set(calls) == {(0, 0.0, 0)}
        assert len(made) < len(calls) / 2
    """
    project.run(source).assert_outcomes(passed=1)


def test_a_plain_value_is_part_of_the_benchmarks_identity(project):
    source = """
    from pytest_dlbench import Derived

    @pytest.mark.dlbench(phases="forward")
    def test_it(dlbench):
        dlbench(torch.mul, X, Derived(int, X.dims[0] * 3))
    """
    project.run(source).assert_outcomes(passed=1)
    [saved] = project.results.values()
    assert saved["identity"]["arguments"]["input 1"] == "24"


@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_other_frameworks_make_their_own(framework):
    pytest.importorskip(framework)
    x = Input(Dim("rows", 4), 3)
    arguments = x, Derived(abs, x), Derived(int, x.dims[0])
    check(lambda x, size, n: x * size / n, *arguments, framework=framework)
