"""The conformance test: every adapter, on each capability that it has and each device it sees."""

from types import SimpleNamespace

import numpy as np
import pytest

from pytest_dlbench import Dim, Input, Recipe, check, communication, frameworks, optimizers, zoo
from pytest_dlbench.adapter import (
    Adapter,
    SupportsAutograd,
    SupportsAutotuners,
    SupportsCompiling,
    SupportsEagerDraws,
    SupportsFlopCounting,
    SupportsKernelTiming,
    SupportsLargeTensors,
    SupportsLargeWeights,
    SupportsMemory,
    SupportsMemoryGuards,
    SupportsModelFiles,
    SupportsModelLibraries,
    SupportsNarrowParts,
    SupportsOperatorControl,
    SupportsPytrees,
    SupportsStockModels,
    SupportsTracing,
    SupportsTraining,
    SupportsTransfers,
    SupportsZoo,
    adds_loss,
    constraint_of,
    require,
    supports,
)
from pytest_dlbench.checks import layouts
from pytest_dlbench.checks.precision import rounded
from pytest_dlbench.errors import CannotRun, NotInstalled
from pytest_dlbench.settings import Cell

pytestmark = pytest.mark.dlbench(frameworks="all", precisions="all")
VALUES = np.random.default_rng(0).standard_normal((2, 3, 4, 5)).astype(np.float32)

CAPABILITIES = [kind for kind in Adapter.__subclasses__() if kind.__module__ == Adapter.__module__]
CAPABILITIES += [SupportsLargeWeights]
_TRAINS = {
    SupportsLargeTensors,
    SupportsAutograd,
    SupportsCompiling,
    SupportsTraining,
    SupportsNarrowParts,
    SupportsPytrees,
    SupportsTracing,
    SupportsMemory,
    SupportsZoo,
}
SHIPPED = {
    "torch": _TRAINS
    | {SupportsFlopCounting, SupportsStockModels, SupportsKernelTiming, SupportsTransfers}
    | {
        SupportsAutotuners,
        SupportsEagerDraws,
        SupportsMemoryGuards,
        SupportsLargeWeights,
        SupportsModelLibraries,
    }
    | {SupportsOperatorControl},
    "tensorflow": _TRAINS | {SupportsFlopCounting, SupportsStockModels},
    "jax": _TRAINS,
    "onnxruntime": {SupportsTracing, SupportsZoo, SupportsModelFiles},
    "numpy": {SupportsTracing},
}


@pytest.fixture
def adapter(dl_framework):
    return frameworks.load(dl_framework)


@pytest.fixture
def cell(adapter, dl_device, dl_precision):
    cell = Cell(adapter.name, str(dl_device), str(dl_precision), "forward")
    with adapter.configured(cell, None):
        yield cell


def loaded(name):
    try:
        return frameworks.load(name)
    except NotInstalled as error:
        pytest.skip(str(error))


def skip_without(adapter, capability):
    if not supports(adapter, capability):
        pytest.skip(f"{adapter.name} lacks {capability.__name__}")


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_adapter_has_exactly_its_capabilities(name):
    adapter = loaded(name)
    assert {kind for kind in CAPABILITIES if supports(adapter, kind)} == SHIPPED[name]
    # mypy holds an adapter only to the protocols that it inherits.
    assert set(CAPABILITIES) & set(type(adapter).__mro__) == SHIPPED[name]


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize("name", frameworks.known())
def test_a_capability_is_given_or_is_a_reason_to_skip(name, capability):
    adapter = loaded(name)
    if supports(adapter, capability):
        assert require(adapter, capability) is adapter
        return
    with pytest.raises(CannotRun, match=f"^{name} "):
        require(adapter, capability)


@pytest.fixture(params=frameworks.known())
def on_cpu(request):
    """Each adapter, NumPy's included, set up for fp32 on the CPU."""
    adapter = loaded(request.param)
    with adapter.configured(Cell(adapter.name, "cpu", "fp32", "forward"), None):
        yield adapter


def ones(adapter, *shape):
    return adapter.tensor(np.ones(shape), "fp32", "cpu")


def test_every_adapter_describes_itself_and_times_a_call(on_cpu):
    assert on_cpu.name in on_cpu.versions()
    assert on_cpu.devices()[0] == "cpu"
    assert on_cpu.lacks("cpu", "fp32") is None
    assert on_cpu.threads() >= 1
    assert on_cpu.classify(ValueError("of the user's own")) is None
    calls = []
    assert isinstance(on_cpu.timer("cpu")(lambda: calls.append(1)), float)
    assert calls == [1]


def test_every_adapter_has_tensors_whose_copies_are_their_own(on_cpu):
    tensor = on_cpu.tensor(VALUES, "fp32", "cpu")
    assert on_cpu.is_tensor(tensor)
    assert not on_cpu.is_module(tensor)
    info = on_cpu.describe(tensor)
    assert (info.shape, info.dtype, info.nbytes) == (VALUES.shape, "fp32", VALUES.nbytes)
    refilled = on_cpu.refill(on_cpu.copy(tensor), -VALUES)
    np.testing.assert_array_equal(on_cpu.to_numpy(refilled), -VALUES)
    np.testing.assert_array_equal(on_cpu.to_numpy(tensor), VALUES)


def test_compiled_code_computes_the_same(on_cpu):
    skip_without(on_cpu, SupportsCompiling)
    double = on_cpu.compiled(lambda x: x + x, on_cpu.usual_mode, [])
    assert on_cpu.to_numpy(double(ones(on_cpu, 2))).tolist() == [2, 2]


def test_a_training_step_returns_the_loss_and_moves_the_weights(on_cpu):
    skip_without(on_cpu, SupportsTraining)
    layer = on_cpu.build(zoo.Dense(5, 2), [(1, 5)]).fn
    weights = [variable.tensor for variable in on_cpu.modules({"": layer}).variables.values()]
    x = ones(on_cpu, 1, 5)
    before = np.mean(on_cpu.to_numpy(layer(x)) ** 2)
    recipe = Recipe(optimizers.Sgd(0.01))
    trainer = on_cpu.trainer(layer, on_cpu.loss, weights, [], recipe, "eager")
    first, second = (on_cpu.to_numpy(trainer.step(None, x)) for _ in range(2))
    assert first == pytest.approx(before, rel=1e-5)
    assert second < first


def test_a_plain_tensor_and_an_ordinary_object_are_no_pytrees(on_cpu):
    skip_without(on_cpu, SupportsPytrees)
    assert on_cpu.open_pytree(ones(on_cpu, 2)) is None
    assert on_cpu.open_pytree(object()) is None


def test_a_trace_is_saved_where_it_is_said_to_be(on_cpu, tmp_path):
    skip_without(on_cpu, SupportsTracing)
    relu = on_cpu.build(zoo.Relu(), [(2,)]).fn if supports(on_cpu, SupportsZoo) else abs
    x = ones(on_cpu, 2)
    path = on_cpu.trace(lambda: relu(x), tmp_path / "trace")
    assert path.exists()
    assert path.is_relative_to(tmp_path)


def test_the_flops_of_a_product_are_counted(on_cpu):
    skip_without(on_cpu, SupportsFlopCounting)
    a, b = ones(on_cpu, 2, 3), ones(on_cpu, 3, 4)
    assert on_cpu.products(lambda: a @ b) == [2 * 2 * 3 * 4]


def test_the_flops_of_a_mixtures_grouped_product_are_counted():
    torch = pytest.importorskip("torch", minversion="2.9")
    rows, experts = torch.ones(6, 8), torch.ones(3, 8, 16)
    ends = torch.tensor([1, 4, 6], dtype=torch.int32)
    counted = loaded("torch").products(lambda: torch._grouped_mm(rows, experts, ends))
    assert counted == [2 * 6 * 8 * 16]


def test_a_copier_fills_its_second_buffer(on_cpu):
    skip_without(on_cpu, SupportsTransfers)
    source, target, copy = on_cpu.copier(3, "cpu", "cpu")
    on_cpu.refill(source, np.array([1, 2, 3], np.uint8))
    copy()
    assert on_cpu.to_numpy(target).tolist() == [1, 2, 3]


def test_stock_models_have_a_resnet(on_cpu):
    skip_without(on_cpu, SupportsStockModels)
    try:
        assert "resnet50" in map(str.lower, on_cpu.stock_models())
    except NotInstalled as error:
        pytest.skip(str(error))


def test_a_model_file_agrees_with_its_reference(on_cpu, tmp_path):
    skip_without(on_cpu, SupportsModelFiles)
    onnx = pytest.importorskip("onnx")
    text = """
        <ir_version: 9, opset_import: ["" : 20]>
        scale (float[N, 2] x) => (float[N, 2] y) <float[2] w = {2, 3}> { y = Mul(x, w) }
    """
    onnx.save(onnx.parser.parse_model(text), tmp_path / "scale.onnx")
    batch = Dim("batch", 1)
    model = on_cpu.open_model(tmp_path / "scale.onnx", batch, None)
    assert (list(model.inputs), model.parameters) == ([Input(batch, 2, grad=False)], 2)
    assert on_cpu.to_numpy(model.fn(ones(on_cpu, 1, 2))).tolist() == [[2, 3]]
    assert model.reference(np.ones((1, 2))).tolist() == [[2, 3]]


def test_only_keras_adds_losses_and_has_constraints(on_cpu):
    skip_without(on_cpu, SupportsAutograd)
    modules = on_cpu.modules({"": on_cpu.build(zoo.Dense(5, 2), [(1, 5)]).fn})
    assert adds_loss(modules) == (on_cpu.name == "tensorflow")
    assert [constraint_of(variable) for variable in modules.variables.values()] == [None, None]


def test_a_networks_parts_have_the_kinds_that_run_files_save():
    torch = loaded("torch")
    body = zoo.Chain(
        zoo.Residual(zoo.Concat(zoo.FirstStep())), zoo.Lstm(2, 2), zoo.FlatDense(2, 2, channels=1)
    )
    network = torch.build(zoo.Tied(zoo.Embedding(3, 2), body), [(1, 2)]).fn
    kinds = [part.kind for part in torch.modules({"": network}).parts]
    assert kinds == [
        "Tied",
        "Embedding",
        "Sequential",
        "Residual",
        "Concat",
        "_Function",
        "_Lstm",
        "_FlatLinear",
    ]


@pytest.mark.parametrize(("name", "has_collectives"), [("torch", True), ("tensorflow", False)])
def test_a_distributed_module_has_collectives_or_is_a_reason_to_skip(name, has_collectives):
    loaded(name)
    module = frameworks.distributed(name)
    assert communication.require_schemes(module, name) is module
    if has_collectives:
        assert communication.require_collectives(module, name) is module
    else:
        with pytest.raises(CannotRun, match="no functions"):
            communication.require_collectives(module, name)


def test_a_distributed_module_without_schemes_is_a_reason_to_skip():
    # It stands in for NumPy's, which would start MPI in this process.
    module = SimpleNamespace(versions=dict, open_communicator=print, launcher_channel=print)
    assert communication.require_collectives(module, "numpy") is module
    with pytest.raises(CannotRun, match="no training schemes"):
        communication.require_schemes(module, "numpy")


def test_an_accelerators_memory_is_seen(adapter, cell):
    skip_without(adapter, SupportsMemory)
    if cell.device == "cpu":
        pytest.skip("the host's memory is not the adapter's to measure")
    peak = adapter.device_memory(cell.device, lambda: adapter.tensor(VALUES, "fp32", cell.device))
    assert peak is None or peak >= VALUES.nbytes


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
    skip_without(adapter, SupportsAutograd)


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
    skip_without(adapter, SupportsZoo)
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
