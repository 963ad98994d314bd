"""What TensorFlow's and JAX's profilers say that a call ran."""

import time
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from pytest_dlbench import frameworks
from pytest_dlbench.frameworks.xla.kernels import KernelReader
from pytest_dlbench.frameworks.xla.spans import Level, Span, timed_runs
from pytest_dlbench.profiling import Operand, OperatorRun

SHAPE = (256, 256)
BYTES = 4 * 256 * 256


def profile_of(framework, run, trace=None):
    with frameworks.load(framework).profiler("cpu") as profiler:
        run()
        start = time.time_ns()
        profile = profiler.profile(nullcontext(run), trace)
        end = time.time_ns()
    assert all(start < one.started < end for one in profile.operators if one.started)
    return profile


def named(profile, name):
    return [one for one in profile.operators if one.name == name]


def test_a_moment_is_shared_by_the_innermost_spans():
    launch, first, second = (OperatorRun(name, 0.0) for name in ("launch", "first", "second"))
    spans = [
        Span(0, 100, Level.LAUNCH, launch),
        Span(10, 30, Level.COMPILING, None),
        Span(40, 80, Level.KERNEL, first),
        Span(60, 120, Level.KERNEL, second),
        Span(130, 135, Level.LAUNCH, launch),
    ]
    times = {run.name: run.seconds * 1e9 for run in timed_runs(spans)}
    assert times == pytest.approx({"launch": 25, "first": 30, "second": 50})


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


@pytest.fixture
def tf():
    return pytest.importorskip("tensorflow")


def test_jax_names_a_fusion_for_its_contents_with_its_scope_and_line(jax, tmp_path):
    @jax.jit
    def scaled(x):
        with jax.named_scope("gate"):
            return 2 * jax.numpy.sin(x)

    x = jax.numpy.ones(SHAPE)
    profile = profile_of("jax", lambda: scaled(x).block_until_ready(), tmp_path)
    [fusion] = profile.operators
    assert (fusion.name, fusion.inner) == ("fusion(multiply, sine)", ("multiply", "sine"))
    assert (fusion.role, fusion.layer, fusion.allocated) == ("compiled", "gate", BYTES)
    assert fusion.operands == (Operand("fp32", SHAPE),)
    assert fusion.source == f"{__file__}:{scaled.__wrapped__.__code__.co_firstlineno + 3}"
    assert (profile.compilations, profile.graph_breaks) == (0, None)
    assert list(profile.trace.rglob("*.xplane.pb"))


def test_jax_shows_eager_copies_and_waits(jax):
    x = jax.numpy.ones(SHAPE)
    profile = profile_of("jax", lambda: float(x.astype("bfloat16")[1, 1]))
    assert [(one.role, one.copied) for one in named(profile, "convert")] == [("copy", BYTES // 2)]
    assert [one.dtype for one in named(profile, "convert")[0].operands] == ["fp32", "bf16"]
    assert [one.role for one in profile.operators].count("wait") == 1
    assert all(one.started and one.source is None for one in profile.operators)


def test_jax_counts_a_sort_once_and_finds_launches_inside_others(jax):
    x = jax.numpy.ones((8, 64))

    def run():
        with jax.disable_jit():
            return jax.numpy.sort(x * x).block_until_ready()

    profile = profile_of("jax", run)
    assert len(named(profile, "sort")) == 1
    assert named(profile, "multiply")[0].started


def test_a_kernel_in_a_thread_pool_has_its_time_though_its_end_is_late_or_lost():
    def event(name, start, end, **stats):
        return SimpleNamespace(name=name, start=start, end=end, text=lambda s: stats.get(s, ""))

    events = [
        event("first", 0, 10, hlo_op="first.1", _p="1"),
        event("second", 100, 110, hlo_op="second.2", _p="2"),
        event("end: first", 110, 110, _c="1"),
        event("the pool's last task", 400, 400),
    ]
    trace = SimpleNamespace(host=events, program=lambda name: None)
    ran = KernelReader("cpu", str).kernels(trace)
    runs = timed_runs([span for kernel in ran for span in kernel.spans(kernel.run)])
    times = {run.name: run.seconds * 1e9 for run in runs}
    assert times == pytest.approx({"first": 100, "second": 300})


@pytest.mark.parametrize(
    ("node", "layer"),
    [("gradient_tape/net/mix/mul_1/Mul", "net/mix"), ("sort/TopKV2", None), ("a/Cast/Read", "a")],
)
def test_tensorflows_own_scopes_are_no_layers(tf, node, layer):
    from pytest_dlbench.frameworks.tensorflow.layer_names import Scopes

    assert Scopes().layer_of(node) == layer


def test_jax_says_what_it_compiles_in_each_call(jax):
    x = jax.numpy.ones(4)

    def run():
        def fresh(x):
            return jax.numpy.tanh(x)

        jax.jit(fresh)(x).block_until_ready()

    profile = profile_of("jax", run)
    assert profile.compilations == 1
    assert profile.recompilations == ["jit(fresh) is traced and compiled again"]


@pytest.mark.parametrize("mode", ["eager", "jit"])
def test_jax_names_a_models_layers_only_for_the_profiler(jax, mode):
    from pytest_dlbench.frameworks.jax.modules import RUN_MODE, Module

    inner = Module("blocks.0", "Sine", lambda _, x: jax.numpy.sin(x), {}, {})
    model = Module("", "Chain", lambda _, x: inner(x @ x), {}, {"0": inner})
    fn, x = frameworks.load("jax").compiled(model, mode, []), jax.numpy.ones(SHAPE)
    profile = profile_of("jax", lambda: fn(x).block_until_ready())
    layers = {one.name: one.layer for one in profile.operators}
    assert (layers["sine"], layers["dot"]) == ("blocks.0", None)
    assert not RUN_MODE.names_layers


@pytest.mark.parametrize(
    ("path", "layer"),
    [
        ("jit(f)/transpose(jvp(Block_0))/Dense_1/dot_general", "Block_0/Dense_1"),
        ("jit(f)/jvp(layer=a)/eqx.nn.Linear/layer=a.b/jit(relu)/max", "a.b"),
        ("jit(f)/jvp(jit(g))/while/body/vmap()/ij,jk->ik/dot_general", None),
    ],
)
def test_jax_layers_from_scopes(jax, path, layer):
    from pytest_dlbench.frameworks.jax.layer_names import layer_of

    assert layer_of(path) == layer


@pytest.mark.parametrize(
    ("mode", "name"), [("eager", "Cast"), ("function", "Cast"), ("xla", "convert")]
)
def test_tensorflow_shows_a_copy_with_its_dtype(tf, tmp_path, mode, name):
    fn = frameworks.load("tensorflow").compiled(lambda x: tf.cast(x, tf.int32), mode, ())
    x = tf.ones(SHAPE)
    profile = profile_of("tensorflow", lambda: fn(x), tmp_path)
    [cast] = (one for one in profile.operators if name in one.name)
    assert cast.operands[0] == Operand("fp32", SHAPE)
    if mode == "eager":
        assert cast.operands[1:] == (Operand("int32", SHAPE),)
    if mode != "xla":  # XLA adds a clamp.
        assert (cast.role, cast.copied) == ("copy", BYTES)
    assert (profile.graphs, profile.compilations) == (int(mode != "eager"), 0)
    assert list(profile.trace.rglob("*.xplane.pb"))


def test_tensorflow_does_not_take_a_permutation_for_data(tf):
    x = tf.ones(SHAPE)
    [copy] = named(profile_of("tensorflow", lambda: tf.transpose(x)), "Transpose")
    assert (copy.operands, copy.copied) == ((Operand("fp32", SHAPE),), BYTES)


def test_tensorflow_says_what_it_traces_in_each_call(tf):
    @tf.function(autograph=False)
    def shifted(x, by):
        return x + by

    x, numbers = tf.ones(4), iter(range(9))
    profile = profile_of("tensorflow", lambda: shifted(x, next(numbers)))
    assert profile.compilations == 1
    assert profile.recompilations == ["tf.function(shifted) is traced again"]


def test_tensorflow_numbers_keras_layers_from_their_models_first(tf):
    import keras

    def build():
        own = [keras.layers.Dense(2, name=name) for name in ("head_7", "pool")]
        return keras.Sequential([keras.layers.Dense(4), keras.layers.Dense(3), *own])

    build()
    model, x = build(), tf.constant(np.ones((2, 5), "float32"))
    graph = tf.function(lambda: model(x), autograph=False)
    model(x)
    expected = {f"sequential/{name}" for name in ("dense", "dense_1", "head_7", "pool")}
    assert {one.layer for one in profile_of("tensorflow", graph).operators} - {None} == expected
    names = frameworks.load("tensorflow").layer_names(model)
    assert {names[id(layer)] for layer in model.layers} == expected
    [added] = named(profile_of("tensorflow", lambda: model.layers[0](x)), "BiasAdd")
    assert added.operands == (Operand("fp32", (2, 4)), Operand("fp32", (4,)))
