"""Tensors in objects and pytrees, given or returned."""

import dataclasses
import enum
import functools
import logging
import threading
from collections import UserDict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import _pytree

from experiments.catalogue.parts import custom
from pytest_dlbench import CheckFailed, Dim, DlbenchError, Input, check

X = Input(Dim("rows", 4), 6)
steep_sine = custom(torch.sin, lambda g, x: 2 * g * x.cos())


def passes(*args, **options):
    return check(*args, **{"seed": 0, "framework": "torch", **options})


def failure(*args, **options):
    with pytest.raises(CheckFailed) as caught:
        passes(*args, **options)
    return caught.value.failure


class Slotted:
    __slots__ = ("held", "unset")

    def __init__(self, held):
        self.held = held


@dataclasses.dataclass(frozen=True)
class Frozen:
    held: object

    def __post_init__(self):
        assert isinstance(self.held, torch.Tensor)


class Sealed:
    """Only its registered functions can reach its tensor."""

    def __init__(self, held):
        self.read = lambda: held

    held = property(lambda self: self.read())


_pytree.register_pytree_node(Sealed, lambda s: ([s.held], None), lambda parts, _: Sealed(*parts))


def in_a_cycle(held):
    made = SimpleNamespace(held=held, children=[])
    made.children.append(SimpleNamespace(parent=made))
    return made


def down_a_chain(held):
    made = SimpleNamespace(held=held)
    for _ in range(1500):
        made = SimpleNamespace(next=made)
    return made


def held_by(box):
    while hasattr(box, "next"):
        box = box.next
    return box[0] if isinstance(box, deque | UserDict) else box.held


BOXES = {
    "namespace": (lambda held: SimpleNamespace(held=held), ".held"),
    "slots": (Slotted, ".held"),
    "frozen": (Frozen, ".held"),
    "deque": (lambda held: deque([held], 3), "[0]"),
    "mapping": (lambda held: UserDict({0: held}), "[0]"),
    "cycle": (in_a_cycle, ".held"),
    "pytree": (Sealed, "[0]"),
}


@pytest.mark.parametrize(("box", "path"), BOXES.values(), ids=BOXES)
def test_a_returned_tensor_is_checked_with_its_gradient(box, path):
    def returning(fn):
        return lambda x: (x + 1, box(fn(x)))

    passes(returning(torch.sin), X, reference=returning(torch.sin))
    wrong = failure(returning(torch.cos), Input(6), reference=returning(torch.sin))
    assert wrong.tensor == f"output[1]{path}"
    assert failure(returning(steep_sine), Input(6)).tensor == "gradient of input 0"


@pytest.mark.parametrize(("box", "path"), BOXES.values(), ids=BOXES)
def test_a_given_tensor_is_cast_and_differentiated(box, path):
    weight, x = torch.randn(6), Input(Dim("rows", 4), 6, grad=False)
    given, seen = box(weight), set()

    def scale(x, given, fn=torch.sin):
        seen.add((type(given), held_by(given).dtype))
        return x * fn(held_by(given))

    assert passes(scale, x, given, precision="bf16").gradients == [f"input 1{path}"]
    assert seen >= {(type(given), torch.bfloat16), (type(given), torch.float64)}
    assert held_by(given) is weight
    wrong = failure(functools.partial(scale, fn=steep_sine), x, given)
    assert wrong.tensor == f"gradient of input 1{path}"


def test_a_long_chain_and_a_shared_tensor_keep_their_shape():
    shared = torch.randn(6)

    def scale(x, chain, pair):
        assert held_by(chain) is pair.first is pair.second
        assert pair.ring.children[0].parent is pair.ring
        return x * pair.first

    pair = SimpleNamespace(first=shared, second=shared, ring=in_a_cycle(shared))
    passed = passes(
        scale, torch.randn(6), down_a_chain(shared), pair, reference=lambda x, _, p: p.first * x
    )
    assert len(passed.gradients) == 2


def test_an_equivalent_container_is_matched_by_name_or_by_order():
    def kernel(x):
        return SimpleNamespace(low=x - 1, high=x + 1, seconds=0.25)

    passes(kernel, X, reference=lambda x: {"high": x + 1, "low": x - 1})
    passes(kernel, X, reference=lambda x: (x - 1, x + 1))
    swapped = failure(kernel, X, reference=lambda x: {"high": x - 1, "low": x + 1})
    assert swapped.tensor == "output.low"


def test_a_cached_property_may_be_read_by_one_side_alone():
    def read(x):
        made = torch.distributions.Categorical(logits=x)
        assert made.probs is not None
        return made

    passes(read, X, reference=lambda x: torch.distributions.Categorical(logits=x))
    given = torch.distributions.Categorical(logits=torch.randn(6))
    passes(lambda d, x: d.probs * x, given, X, reference=lambda d, x: d.logits.softmax(0) * x)
    assert "probs" not in vars(given)


def test_objects_without_tensors_arrive_as_they_are(request):
    settings = SimpleNamespace(
        kind=enum.Enum("Kind", "a b").a,
        logger=logging.getLogger(),
        lock=threading.Lock(),
        request=request,
        words=dict.fromkeys(map(str, range(5000)), 0),
    )

    def kernel(x, given):
        assert given is settings
        return x.sin(), given

    passes(kernel, Input(6), settings, reference=lambda x, _: (x.sin(), None))


def test_a_module_inside_an_object_is_borrowed():
    holder = SimpleNamespace(layer=nn.Linear(6, 3))
    passed = passes(lambda h, x: h.layer(x), holder, X, precision="bf16")
    assert "parameter input 0.layer.weight" in passed.gradients
    assert holder.layer.weight.dtype == torch.float32


def test_one_object_may_hold_the_kernel_s_module_and_the_reference_s():
    both = SimpleNamespace(fast=nn.Linear(6, 3), plain=nn.Linear(6, 3))
    passes(lambda b, x: b.fast(x), both, X, reference=lambda b, x: b.plain(x))
    passes(lambda x: both.fast(x), X, reference=lambda x: both.plain(x), precision="bf16")


def test_a_number_that_says_how_full_a_buffer_is_goes_back_with_it():
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.zeros(6))
            self.filled = 0

        def forward(self, x):
            if not self.filled:
                self.table.copy_(torch.arange(6))
                self.filled = 6
            return x * self.table

    module = Table()
    check(module, X, reference=lambda x: x * torch.arange(6))
    assert (module.filled, module.table.sum()) == (0, 0)


def test_a_module_s_plain_attributes_and_sparse_buffers_are_put_back():
    class Graph(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("edges", torch.eye(6).to_sparse())
            self.table, self.rows, self.seen = None, 0, []

        def forward(self, x):
            assert self.edges.is_sparse
            self.table, self.rows = x.detach(), len(x)
            self.seen.append(self.table)
            return (self.edges @ x.T).T

    graph = Graph()
    edges = graph.edges
    passes(graph, X, reference=lambda x: (graph.edges.to_dense() @ x.T).T)
    assert (graph.table, graph.rows, graph.seen) == (None, 0, [])
    assert graph.edges is edges


@pytest.mark.parametrize("size", [2, 200_000])
def test_an_array_that_the_call_changes_is_compared_and_put_back(size):
    def advancing(step):
        def kernel(x, state):
            state.positions += step
            return x * 2

        return kernel

    state = SimpleNamespace(positions=np.zeros(size, np.int8))
    passes(advancing(1), Input(6), state, reference=advancing(1))
    found = failure(advancing(2), Input(6), state, reference=advancing(1))
    assert found.tensor == "input 1.positions afterwards"
    assert not state.positions.any()


def test_a_given_generator_is_random_and_is_not_advanced():
    def dropout(x, generator, keep=0.5):
        return x * (torch.rand(x.shape, generator=generator, dtype=x.dtype) < keep) * 2

    generator, wide = torch.Generator().manual_seed(3), Input(64, 64)
    state = generator.get_state()
    passes(dropout, wide, generator, reference=functools.partial(dropout))
    failure(functools.partial(dropout, keep=0.7), wide, generator, reference=dropout)
    assert torch.equal(generator.get_state(), state)


def test_a_copy_does_not_run_its_original_s_finalizer():
    closed = []

    class Owner:
        def __del__(self):
            closed.append(self)

    owner = Owner()
    owner.held = torch.randn(6)
    passes(lambda x, o: x * o.held, Input(6), owner)
    assert closed == []


@pytest.mark.parametrize("hide", [lambda t: iter([t]), lambda t: {t}, lambda t: (u for u in [t])])
def test_what_hides_a_tensor_is_refused(hide):
    with pytest.raises(DlbenchError, match=r"input 1\.part is a \w+ that holds tensors.*Pass them"):
        passes(lambda x, _: x, X, SimpleNamespace(part=hide(torch.ones(2))))
    with pytest.raises(DlbenchError, match=r"output\[1\] is a \w+ that holds tensors.*Return them"):
        passes(lambda x: (x + 1, hide(x * 2)), X)


class Cache:
    def __init__(self, depth):
        self.keys, self.length = [torch.randn(6) for _ in range(depth)], depth


def decode(x, cache, scale=1.0, step=1):
    result = x * sum(cache.keys, torch.ones_like(x))
    cache.keys.append(x * scale)
    cache.length += step
    return result


@pytest.mark.parametrize("inplace", [False, [1]])
@pytest.mark.parametrize("depth", [0, 2])
def test_what_a_call_appends_or_counts_is_compared(depth, inplace):
    cache, options = Cache(depth), {"reference": functools.partial(decode), "inplace": inplace}
    keys = list(cache.keys)
    passes(decode, Input(6), cache, **options)
    for fault, path in (({"scale": 2}, f"keys[{depth}]"), ({"step": 2}, "length")):
        found = failure(functools.partial(decode, **fault), Input(6), cache, **options)
        assert found.tensor == f"input 1.{path} afterwards"
    forgets = failure(lambda x, c: decode(x, Cache(0)) * sum(c.keys, 1), Input(6), cache, **options)
    assert "was not written" in forgets.message
    assert (cache.keys, cache.length) == (keys, depth)


def test_the_gradient_of_a_written_tensor_is_checked():
    def recording(fn):
        def kernel(x, notes):
            notes["loss"] = fn(x)
            return x + 1

        return kernel

    notes = {}
    passes(recording(torch.sin), X, notes)
    assert failure(recording(steep_sine), Input(6), notes).tensor == "gradient of input 0"
    assert notes == {}


def test_a_running_mean_may_stop_its_gradient():
    def centre(x, state):
        state.mean = 0.9 * state.mean + 0.1 * x.detach().mean(0)
        return x * 2

    for x in (X, torch.randn(4, 6)):
        passes(centre, x, SimpleNamespace(mean=torch.ones(6)))


@pytest.mark.parametrize("inplace", [False, [1]])
def test_a_write_in_place_is_compared_with_any_kind_of_reference(inplace):
    def writing(row):
        def kernel(x, cache):
            if row is not None:
                cache.keys[row] = x
            return x * 2

        return kernel

    def replacing(x, cache):
        cache.keys = torch.stack([cache.keys[0], x])
        return x * 2

    def in_numpy(x, cache):
        np.copyto(cache.keys[1], x)
        return x * 2

    given = Input(6), SimpleNamespace(keys=torch.ones(2, 6))
    passes(replacing, *given, reference=writing(1), inplace=inplace)
    for reference in (writing(1), replacing, in_numpy):
        passes(writing(1), *given, reference=reference, inplace=inplace)
        for row in (0, None):
            found = failure(writing(row), *given, reference=reference, inplace=inplace)
            assert found.tensor == "input 1.keys afterwards"
    assert given[1].keys.eq(1).all()


def test_scratch_space_has_to_be_declared():
    def kernel(x, space):
        space.scratch.copy_(x.detach()[0] * 3)
        return x.sin()

    given, reference = (X, SimpleNamespace(scratch=torch.ones(6))), lambda x, _: x.sin()
    assert "pass inplace=[1]" in failure(kernel, *given, reference=reference).message
    passes(kernel, *given, reference=reference, inplace=[1])


def test_a_declared_overwrite_is_compared_although_a_result_is_returned():
    def fused(share):
        return lambda x, residual: (residual.add_(x * share), x * 2)[1]

    passes(fused(1), X, X, reference=fused(1), inplace=[1])
    for share in (0, 2):
        found = failure(fused(share), Input(6), Input(6), reference=fused(1), inplace=[1])
        assert found.tensor == "input 1 afterwards"
    passes(lambda x: x.relu(), X, reference=lambda x: x.relu_(), inplace=[0])


def test_running_statistics_that_never_move_are_wrong():
    still = nn.BatchNorm1d(6, momentum=0.0)
    assert failure(still, Input(8, 6), reference=nn.BatchNorm1d(6)).tensor.startswith("buffer run")


@dataclasses.dataclass
class Past:
    states: list


class Decoder(nn.Module):
    class Block(nn.Linear):
        scale = 1.0

        def forward(self, x, past, index):
            y = super().forward(x).tanh()
            past.states[index] = torch.cat([past.states[index], y * self.scale])
            return x + past.states[index].mean(0)

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(self.Block(6, 6) for _ in range(7))

    def forward(self, x, past):
        for index, block in enumerate(self.blocks):
            x = block(x, past, index)
        return x


def test_a_deep_model_s_layers_write_into_its_cache():
    class Spoils(Decoder):
        def forward(self, x, past):
            y = super().forward(x, past)
            past.states[3] = past.states[3] * 1.01
            return y

    past = Past([torch.randn(3, 6) for _ in range(7)])
    assert "each layer" in passes(Decoder(), Input(1, 6), past, reference=Decoder()).against
    found = failure(Spoils(), Input(1, 6), past, reference=Decoder())
    assert found.tensor == "input 1.states[3] afterwards"
    assert [len(state) for state in past.states] == [3] * 7


def test_a_cache_that_fills_once_or_is_a_module_is_timed_as_it_was_given(project):
    source = """
        from collections import Counter
        from types import SimpleNamespace
        pytestmark = pytest.mark.dlbench(phases="forward")

        def test_filled_once(dlbench):
            seen = Counter()

            def attend(x, cache):
                seen[cache.keys is None] += 1
                if cache.keys is None:
                    cache.keys = x * 3
                return cache.keys * 2

            dlbench(attend, X, SimpleNamespace(keys=None))
            assert seen[False] <= 3 < seen[True]

        def test_module(dlbench):
            cache, depths = torch.nn.Module(), set()
            cache.register_buffer("position", torch.tensor(8))

            def step(x, cache):
                depths.add(int(cache.position))
                cache.position += 1
                return x * 2

            dlbench(step, X, cache)
            assert (max(depths), cache.position) == (8, 8)
    """
    project.run(source).assert_outcomes(passed=2)


def test_a_list_is_given_afresh_to_a_call_with_no_tensor(project):
    source = """
        @pytest.mark.dlbench(phases="forward")
        def test_it(dlbench):
            def push(stack):
                stack.append(1)
                assert len(stack) == 1

            dlbench(push, [], check=False)
    """
    project.run(source).assert_outcomes(passed=1)


def test_a_cache_is_timed_at_the_depth_that_it_was_given_with(project):
    run = project.run("""
        from types import SimpleNamespace

        @pytest.mark.dlbench(phases="all")
        @pytest.mark.parametrize("depth", [0, 3])
        @pytest.mark.parametrize("options", [{}, {"inplace": [1]}, {"check": False}])
        def test_decode(dlbench, depth, options):
            layer, depths = torch.nn.Linear(4, 4), []

            def decode(x, cache):
                depths.append(len(cache.keys))
                cache.keys.append(layer(x))
                return sum(cache.keys)

            cache = SimpleNamespace(keys=[torch.ones(2, 4) for _ in range(depth)])
            dlbench(decode, Input(2, 4), cache, **options)
            # One call, off the clock, finds out that the cache keeps growing.
            assert [seen for seen in depths if seen != depth] in ([], [depth + 1])
            assert len(cache.keys) == depth
        """)
    run.assert_outcomes(passed=18)


def test_an_argument_s_setup_is_not_repeated_in_timed_calls(project):
    run = project.run("""
        import functools
        from types import SimpleNamespace

        from pytest_dlbench.benchmark.stopwatch import Stopwatch

        setups = []

        class Table:
            def __init__(self):
                self.angles = torch.rand(4)

            @functools.cached_property
            def cosines(self):
                setups.append(1)
                return self.angles.cos()

        def planned(x, memo):
            if x.shape not in memo.plans:
                setups.append(1)
                memo.plans[x.shape] = 2
            return x * memo.plans[x.shape]

        def advancing(x, state):
            if state.position is None:
                setups.append(1)
                state.position = torch.zeros((), dtype=torch.int64)
            state.position.add_(1)
            return x * 2

        CASES = {
            "property": (lambda x, table: x * table.cosines, Table(), False),
            "plans": (planned, SimpleNamespace(plans={}), False),
            "position": (advancing, SimpleNamespace(position=None), True),
        }

        @pytest.mark.dlbench(phases=["forward", "train"])
        @pytest.mark.parametrize("name", CASES)
        def test_it(dlbench, monkeypatch, name):
            fn, given, is_fresh_each_time = CASES[name]
            layer, take, timed, held = torch.nn.Linear(4, 4), Stopwatch.take, [], set(vars(given))

            def counting(*args, **kwargs):
                setups.clear()
                timing = take(*args, **kwargs)
                timed.append(len(setups))
                return timing

            monkeypatch.setattr(Stopwatch, "take", counting)
            dlbench(lambda x, state: fn(layer(x), state), Input(2, 4), given)
            assert [count > 0 for count in timed] == [is_fresh_each_time]
            assert set(vars(given)) == held and not getattr(given, "plans", None)
        """)
    run.assert_outcomes(passed=6)


def pooled(x, given, unused=1.0):
    pool, key = given.pool, (x.shape, x.dtype)
    if key not in pool:
        pool[key] = torch.ones_like(x).tril() + torch.ones_like(x).triu(1) * unused
    return x * pool[key].tril()


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("reference", [None, functools.partial(pooled), lambda x, _: x.tril()])
def test_an_argument_may_pool_tensors_by_shape_and_dtype(reference, is_warm):
    given = SimpleNamespace(pool={})
    if is_warm:
        pooled(torch.ones(4, 6), given)
    passes(pooled, X, given, reference=reference)
    assert len(given.pool) == is_warm


def test_a_kernel_may_store_an_activation_that_the_reference_does_not():
    def storing(fn):
        def kernel(x, notes):
            notes.last = fn(x)
            return notes.last * 2

        return kernel

    given, reference = (Input(6), SimpleNamespace(last=None)), lambda x, _: x.sin() * 2
    passes(storing(torch.sin), *given, reference=reference)
    assert failure(storing(steep_sine), *given, reference=reference).tensor == "gradient of input 0"


def test_a_pool_s_entries_are_held_to_the_reference_s():
    given = Input(4, 6), SimpleNamespace(pool={})
    wrong = failure(functools.partial(pooled, unused=2.0), *given, reference=pooled)
    assert "afterwards is wrong" in wrong.message
    left_out = failure(lambda x, _: x.tril(), *given, reference=pooled)
    assert "was not written" in left_out.message


@pytest.mark.parametrize("read", [lambda s: s.item(), lambda s: s.detach()])
def test_a_tensor_in_an_object_is_a_constant_unless_it_asks_for_a_gradient(read):
    def kernel(x, given):
        return x * given.scale + read(given.scale)

    assert passes(kernel, X, SimpleNamespace(scale=torch.tensor(2.0))).gradients == ["input 0"]
    asking = SimpleNamespace(scale=torch.tensor(2.0, requires_grad=True))
    assert failure(kernel, Input(6), asking).tensor == "gradient of input 1.scale"


@pytest.mark.parametrize(
    ("dtype", "precision"), [(torch.float32, "bf16"), (torch.float64, "fp32")], ids=str
)
def test_a_table_keeps_the_dtype_that_the_call_needs(dtype, precision):
    def kernel(x, given, factor=1.0):
        return (x.to(dtype) @ given.table * factor).to(x.dtype)

    given = X, SimpleNamespace(table=torch.randn(6, 6, dtype=dtype))
    options = {"precision": precision, "reference": lambda x, g: x @ g.table.to(x.dtype)}
    passes(kernel, *given, **options)
    assert failure(functools.partial(kernel, factor=1.2), *given, **options).tensor == "output"


def test_packed_bits_are_not_cast_and_do_not_loosen_the_tolerance():
    def kernel(x, given, factor=1.0):
        assert torch.equal(given.bits, bits)
        return x @ (given.bits.view(torch.int16) >> 8).to(x.dtype) * factor

    bits = torch.randn(6, 6).half()
    passes(kernel, X, SimpleNamespace(bits=bits))
    slightly_off = functools.partial(kernel, factor=1.0005)
    assert failure(slightly_off, X, SimpleNamespace(bits=bits), reference=kernel).tensor == "output"


@pytest.mark.parametrize(("dtype", "precision"), [(torch.float32, "bf16"), (torch.half, "fp32")])
def test_a_table_is_cast_if_the_call_needs_that(dtype, precision):
    given = SimpleNamespace(table=torch.randn(6, 6, dtype=dtype))
    passes(lambda x, g: x @ g.table, X, given, precision=precision)


def test_a_tensor_that_cannot_be_read_is_passed_as_it_is():
    def kernel(x, given):
        assert given.like is like
        return x.sin().reshape(given.like.shape)

    like = torch.empty(2, 3, device="meta")
    passes(kernel, Input(6), SimpleNamespace(like=like))


SPARSE = {
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "bsr": lambda dense: dense.to_sparse_bsr((2, 2)),
}


@pytest.mark.filterwarnings("ignore:Sparse .* beta")
@pytest.mark.parametrize("convert", SPARSE.values(), ids=SPARSE)
def test_a_sparse_argument_stays_sparse(convert):
    matrix, layouts = convert(torch.randn(6, 6).relu()), set()

    def product(a, b, fn=torch.sin):
        layouts.add(a.layout)
        return fn(a.to_dense()) @ b

    passed = passes(product, matrix, Input(6, 2), reference=lambda a, b: np.dot(np.sin(a), b))
    assert (layouts, passed.gradients) == ({matrix.layout}, ["input 1", "input 0.values"])
    wrong = failure(functools.partial(product, fn=steep_sine), matrix, Input(6, 2))
    assert wrong.tensor == "gradient of input 0.values"


def test_a_subclass_and_a_jagged_tensor_keep_their_kind():
    class Tagged(torch.Tensor):
        pass

    def kernel(tagged, jagged):
        assert (type(tagged), jagged.layout) == (Tagged, torch.jagged)
        return tagged * 2, jagged.sin()

    jagged = torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(4, 3)], layout=torch.jagged)
    passed = passes(kernel, torch.randn(3).as_subclass(Tagged), jagged)
    assert passed.gradients == ["input 0", "input 1.values"]


def test_a_jax_pytree_is_cast_and_differentiated():
    jax = pytest.importorskip("jax")

    @jax.tree_util.register_pytree_node_class
    class Weights(Sealed):
        def tree_flatten(self):
            return [self.held], None

        @classmethod
        def tree_unflatten(cls, _, parts):
            return cls(*parts)

    steep = jax.custom_vjp(lambda w: w)
    steep.defvjp(lambda w: (w, None), lambda _, g: (2 * g,))
    given = Weights(jax.numpy.arange(1.0, 7.0)), Input(6, grad=False)
    passed = passes(lambda w, x: Weights(w.held * x), *given, framework="jax", precision="bf16")
    assert passed.gradients == ["input 0[0]"]
    found = failure(lambda w, x: steep(w.held) * x, *given, framework="jax")
    assert found.tensor == "gradient of input 0[0]"


def test_tensorflow_s_composite_tensors_stay_what_they_are():
    tf = pytest.importorskip("tensorflow")

    def kernel(sparse, ragged):
        return tf.sparse.to_dense(sparse) * 2, ragged * 2

    given = tf.sparse.from_dense(tf.eye(3)), tf.ragged.constant([[1.0, 2.0], [3.0]])
    passed = passes(kernel, *given, framework="tensorflow")
    assert passed.gradients == ["input 0.values", "input 1[0]"]
    found = failure(
        kernel, *given, framework="tensorflow", reference=lambda s, r: (kernel(s, r)[0], r * 3)
    )
    assert found.tensor == "output[1][0]"
