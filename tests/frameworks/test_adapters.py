"""The conformance test: every registered adapter, on every device that it sees."""

import numpy as np
import pytest

from pytest_dlbench import Input, check, frameworks, zoo
from pytest_dlbench.adapter import SupportsAutograd, supports
from pytest_dlbench.checks import layouts
from pytest_dlbench.checks.precision import rounded
from pytest_dlbench.settings import Cell

pytestmark = pytest.mark.dlbench(frameworks="all", precisions="all")
VALUES = np.random.default_rng(0).standard_normal((2, 3, 4, 5)).astype(np.float32)


@pytest.fixture
def adapter(dl_framework):
    return frameworks.load(dl_framework)


@pytest.fixture
def cell(adapter, dl_device, dl_precision):
    cell = Cell(adapter.name, str(dl_device), str(dl_precision), "forward")
    with adapter.configured(cell, None):
        yield cell


def test_tensors_hold_exactly_the_rounded_values_in_any_layout(adapter, cell):
    for layout in ("contiguous", "transposed", "sliced", "expanded", "channels_last"):
        values = layouts.conform(layout, rounded(VALUES, cell.dtype))
        strides = layouts.strides(layout, values.shape) if adapter.has_strides else None
        tensor = adapter.tensor(values, cell.dtype, cell.device, strides)
        info = adapter.describe(tensor)
        assert (info.dtype, info.device, info.strides) == (cell.dtype, cell.device, strides)
        copy = adapter.to_numpy(tensor)
        np.testing.assert_array_equal(adapter.to_numpy(adapter.refill(tensor, -values)), -values)
        np.testing.assert_array_equal(copy, values)


@pytest.fixture
def trains(adapter):
    if not supports(adapter, SupportsAutograd):
        pytest.skip("it runs whole graphs, for inference only")


def test_the_tape_gives_gradients_and_nothing_for_what_it_did_not_reach(adapter, cell, trains):
    x, unused, upstream = (
        adapter.tensor(np.full(3, v), cell.dtype, cell.device) for v in (2, 1, 3)
    )
    tape = adapter.record(lambda s: {"y": s[0] * s[0], "z": upstream * upstream}, [x, unused])
    assert tape.tracked == {"y"}
    gradient, nothing = tape.gradients({"y": upstream})
    assert adapter.to_numpy(gradient).tolist() == [12] * 3
    assert nothing is None or not adapter.to_numpy(nothing).any()


def test_a_tap_sees_and_replaces_a_value_and_its_gradient(adapter, cell, trains):
    x, upstream = (adapter.tensor(np.full(1, v), cell.dtype, cell.device) for v in (2, 3))
    seen = []

    def swap(tensor):
        seen.append(adapter.to_numpy(tensor).item())
        return adapter.tensor(np.full(1, 5), cell.dtype, cell.device)

    tape = adapter.record(lambda s: {"y": adapter.tap(s[0] * s[0], swap, swap) * 2}, [x])
    [gradient] = tape.gradients({"y": upstream})
    assert seen == [4, 6]
    assert [adapter.to_numpy(t).item() for t in (tape.outputs["y"], gradient)] == [10, 20]


def test_a_borrowed_layer_computes_in_the_precision_and_comes_back_unchanged(adapter, cell, trains):
    layer = adapter.build(zoo.Dense(5, 2), [(1, 5)]).fn
    modules = adapter.modules({"": layer})
    before = {name: adapter.to_numpy(v.tensor) for name, v in modules.variables.items()}
    for name, variable in modules.variables.items():
        variable.load(np.ones_like(before[name]), cell.dtype, cell.device)
    modules.prepare(cell.dtype, False, 0)
    y = layer(adapter.tensor(np.ones((1, 5)), cell.dtype, cell.device))
    assert (adapter.describe(y).dtype, adapter.to_numpy(y).tolist()) == (cell.dtype, [[6, 6]])
    for variable in modules.variables.values():
        variable.restore()
    modules.restore()
    for name, variable in adapter.modules({"": layer}).variables.items():
        assert adapter.describe(variable.tensor).dtype == "fp32"
        np.testing.assert_array_equal(adapter.to_numpy(variable.tensor), before[name])


def test_a_layer_has_the_zoos_weights(adapter):
    layer = zoo.Conv(3, 4, kernel=3, stride=2, pad=1)
    built = adapter.build(layer, [(1, 3, 8, 8)])
    held = {}
    if supports(adapter, SupportsAutograd):
        variables = adapter.modules({"": built.fn}).variables
        held = {name: adapter.to_numpy(variable.tensor) for name, variable in variables.items()}
    np.testing.assert_equal(dict(built.weights(held)), layer.weights())


def test_a_new_operator_takes_one_line(cell, trains):
    tanh = zoo.Function(np.tanh, torch="tanh", tensorflow="math.tanh", jax="numpy.tanh")
    where = {"framework": cell.framework, "device": cell.device, "precision": cell.precision}
    assert check(tanh, Input(40), seed=0, **where).against.startswith("NumPy reference")


def test_tensorflow_gets_its_random_state_and_tf32_back():
    tf = pytest.importorskip("tensorflow")

    def second_draw(between):
        tf.random.set_seed(5)
        tf.random.uniform([])
        between()
        return float(tf.random.uniform([]))

    def checked():
        check(tf.nn.dropout, Input(64), 0.5, framework="tensorflow", seed=0)

    try:
        assert second_draw(checked) == second_draw(lambda: None)
    finally:
        tf.random.set_seed(None)
    assert tf.config.experimental.tensor_float_32_execution_enabled()


def test_jaxs_timer_waits_for_every_call_of_a_batch():
    jax = pytest.importorskip("jax")
    x, results = jax.numpy.ones((600, 600)), []

    def run():
        results.extend(x @ x for _ in range(4))
        return results[-1]

    frameworks.load("jax").timer("cpu")(run)
    assert all(result.is_ready() for result in results)
