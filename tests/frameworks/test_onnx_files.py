"""A user's .onnx file is timed, or refused for the true cause. A wrong runtime is caught."""

from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from pytest_dlbench import Dim, Input, check, frameworks, zoo
from pytest_dlbench.benchmark import models
from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.benchmark.run import run
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subjects.call import CallSubject
from pytest_dlbench.errors import CheckFailed, DlbenchError
from pytest_dlbench.settings import Cell, TimingSettings

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

DATASETS = Path(onnxruntime.__file__).parent / "datasets"
SQUEEZENET = Path(onnx.__file__).parent / "backend/test/data/light/light_squeezenet.onnx"


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def model_of(graph, opset=20, **weights):
    opsets = f'"" : {opset}, "ai.onnx.ml" : 3, "com.microsoft" : 1, "own" : 1'
    model = onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{opsets}]> g {graph}")
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


@pytest.fixture
def saved(tmp_path):
    def save(graph, opset=20, **weights):
        onnx.save(model_of(graph, opset, **weights), tmp_path / "net.onnx")
        return tmp_path / "net.onnx"

    return save


def timed(path, sample=None):
    cell = Cell("onnxruntime", "cpu", "fp32", "forward")
    adapter = frameworks.load("onnxruntime")
    settings = BenchmarkSettings(adapter, cell, ["forward"], 0, TimingSettings(max_time=0.002))
    result = run(CallSubject(Call(models.find(str(path), Path(), sample), ())), settings)
    assert result.timing is not None
    return result


def notes(result):
    return "; ".join([*result.check.left_out, *result.check.notes])


def plant(monkeypatch, change, only_timed=False):
    """Has the runtime return `change(name, value)`. The timed session asks for no names."""
    real = onnxruntime.InferenceSession.run

    def wrong(session, names, feed):
        values = real(session, names, feed)
        if only_timed and names:
            return values
        return list(map(change, names or [y.name for y in session.get_outputs()], values))

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", wrong)


def scaling(target, factor):
    return lambda name, value: value * np.float32(factor) if name == target else value


DENSE = "(float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }"
LABELS = "(float[N, 64] x) => (int64[N] y) { s = MatMul(x, w) y = ArgMax<axis=1, keepdims=0>(s) }"
SOFTMAX = "(float[N, 64] x) => (float[N, 64] y) { s = MatMul(x, w) y = Softmax(s) }"
NOISY = "(float[N, 512] x) => (float[N, 512] y) { r = RandomNormalLike(x) y = Add(x, r) }"
STRINGS = "(string[N] x) => (string[N] y) { y = StringConcat(x, x) }"
SPLIT = "(float[N, 4] x) => (seq(float[]) y) { y = SplitToSequence<axis=1>(x) }"
WORDS = "(string[N] x) => (seq(string[N]) y) { y = SequenceConstruct(x, x) }"
CHAOTIC = "(float[N, 64] x) => (float[N, 64] y) { s = MatMul(x, w) y = Sin(s) }"
# Every column has the same terms in another order, so only rounding tells the sums apart.
TIED = np.stack([np.roll(normal(64), shift) for shift in range(64)])


def test_the_error_is_measured_and_the_reference_is_named(saved):
    record = timed(saved(DENSE, w=normal(64, 64))).check
    assert 1e-9 < record.worst_error < 1e-6
    assert record.against == "ONNX's reference evaluator"


def test_a_network_of_the_zoo_has_its_error_measured_too():
    network = zoo.Chain(first=zoo.Dense(8, 8), second=zoo.Dense(8, 4))
    data = Input(Dim("batch", 4), 8)
    record = check(network, data, framework="onnxruntime", model=True, gradients=False, seed=0)
    assert 0 < record.worst_error < 1e-5
    assert record.against == "NumPy reference in fp64"


def test_a_file_that_onnxs_checker_rejects():
    assert timed(DATASETS / "mul_1.onnx").parameters == 6


def test_a_classifier_with_labels_and_maps():
    assert "uses 6 of its 12 coefficients" in notes(timed(DATASETS / "logreg_iris.onnx"))


@pytest.mark.skipif(not SQUEEZENET.exists(), reason="this onnx ships no test data")
def test_a_softmax_of_huge_equal_logits():
    assert "in stages" in notes(timed(SQUEEZENET))


@pytest.mark.parametrize(
    "graph",
    [
        "(double[N, 4] x) => (double[N, 4] y) { y = Softmax(x) }",
        "(float16[N, 40] x) => (float16[N, 40] y) { e = Exp(x) y = Softmax(e) }",
        "(float[N, 40] x) => (float[N, 40] y) { h = Cast<to=10>(x) e = Exp(h) y = Cast<to=1>(e) }",
        "(float[N, 4] x, float s) => (float[N, 4] y) { y = Mul(x, s) }",
        "(uint32[N, 4] x, bool[N, 4] m) => (float[N, 4] y, bool[N, 4] n) "
        "{ y = Cast<to=1>(x) n = Not(m) }",
        "(seq(float[N, 4]) x) => (float[M, 4] y) { y = ConcatFromSequence<axis=0>(x) }",
        "(float[N, 4] x) => (float[N, 4] y) { y = Relu(t) t = Neg(x) }",
        "(float[N, 4] x) => (float[N, 4] y) { z = Relu(x) y = Log(z) }",
        "(float[N, 4] x) => (float[N, 4] y) { y = Gelu(x) }",
        "(float[N, 4] x) => (float[N, 4] y) { y = RandomUniformLike<low=2.0, high=3.0>(x) }",
        "(float[N, 4] x, bool c) => (float[N, 4] y) { t = Neg(x) y = If(c) <"
        "then_branch = a () => (float[N, 4] u) { u = Softmax(t) },"
        "else_branch = b () => (float[N, 4] v) { v = Add(t, x) }> }",
        "(float[N, 4] x) => (float[N, 4] y) { y = own.Twice(x) }"
        '<domain: "own", opset_import: ["" : 20]> Twice (a) => (b) { b = Add(a, a) }',
        "(float[N, 4] x, double[0] like) => (double[N, 4] y) { y = CastLike(x, like) }",
        "(float[N, 4] x) => (optional(float[N, 4]) y) { y = Optional(x) }",
        "(optional(seq(float[2])) x) => (bool b, seq(float[2]) y) "
        "{ b = OptionalHasElement(x) y = OptionalGetElement(x) }",
        WORDS,
        STRINGS,
        SPLIT,
        NOISY,
    ],
)
def test_kinds_of_input_output_and_graph(saved, graph):
    assert timed(saved(graph)).check.examples


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (11, "Softmax(x)"),
        (11, "LogSoftmax<axis=2>(x)"),
        (11, "Hardmax(x)"),
        (13, "Softmax<axis=0>(x)"),
        (9, "BatchNormalization<momentum=0.9>(x, b, b, b, v)"),
        (7, "Upsample<scales=[1.0, 1.0, 2.0, 2.0]>(x)"),
        (9, 'Upsample<mode="linear">(x, s)'),
        (10, "Resize(x, s)"),
        (11, 'Resize<mode="linear">(x, none, s)'),
        (12, 'MaxPool<kernel_shape=[2, 2], strides=[2, 2], auto_pad="SAME_LOWER">(x)'),
        (12, "MaxPool<kernel_shape=[3, 2], pads=[1, 0, 2, 1]>(x)"),
        (12, "MaxPool<kernel_shape=[2, 2], strides=[2, 3], dilations=[2, 1], ceil_mode=1>(x)"),
        (11, "AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(x)"),
        (19, "AveragePool<kernel_shape=[3, 3], pads=[1, 0, 1, 2], count_include_pad=1>(x)"),
        (11, "ConvTranspose<strides=[2, 3], pads=[1, 0, 0, 2], output_padding=[1, 0]>(x, w, b)"),
        (11, "ConvTranspose<group=2, dilations=[2, 1]>(x, w)"),
        (11, 'ConvTranspose<strides=[2, 2], auto_pad="SAME_UPPER">(x, w)'),
        (11, "ConvTranspose<strides=[2, 2], output_shape=[14, 16]>(x, w)"),
    ],
)
def test_operators_that_the_evaluator_gets_wrong_or_is_slow_at(saved, opset, node):
    weights = {
        "w": normal(4, 4, 3, 3),
        "b": normal(4),
        "v": normal(4) ** 2,
        "s": np.float32([1, 1, 2, 3]),
        "none": np.float32([]),
    }
    graph = f"(float[N, 4, 7, 8] x) => (float[A, B, C, D] y) {{ y = {node} }}"
    assert timed(saved(graph, opset, **weights)).check.worst_error < 1e-5


def test_open_sizes_are_shared_by_name(saved):
    path = saved("(float[N, L, 4] x, float[L, L] m) => (float[N, L, 4] y) { y = MatMul(m, x) }")
    with pytest.raises(DlbenchError, match="Give it as --dl-input Nx4"):
        timed(path)
    with pytest.raises(DlbenchError, match="5x3 does not fit"):
        timed(path, (5, 3))
    assert list(timed(path, (5, 4)).identity.inputs.values()) == ["fp32[2, 5, 4]", "fp32[5, 5]"]


def test_an_input_whose_values_matter_is_read_from_beside_the_file(saved, tmp_path):
    path = saved("(float[3, 4] x, int64[2] shape) => (float[A, B] y) { y = Reshape(x, shape) }")
    with pytest.raises(DlbenchError, match=r"(?s)fails on the inputs.*savez\('net.inputs.npz'"):
        timed(path)
    np.savez(tmp_path / "net.inputs.npz", shape=[2, 6])
    assert "values from net.inputs.npz: shape" in notes(timed(path))


def test_a_saved_input_may_be_empty(saved, tmp_path):
    path = saved("(float[P] past, float[4] x) => (float[M] y) { y = Concat<axis=0>(past, x) }")
    np.savez(tmp_path / "net.inputs.npz", past=[])
    timed(path)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"z": [1.0]}, "holds z, which is no input"),
        ({"x": np.ones((2, 3))}, r"holds x as float64\[2, 3\]"),
        ({"x": np.array([{}])}, "cannot be read as arrays"),
    ],
)
def test_saved_values_that_do_not_fit(saved, tmp_path, arrays, message):
    np.savez(tmp_path / "net.inputs.npz", **arrays)
    with pytest.raises(DlbenchError, match=message):
        timed(saved(DENSE, w=normal(64, 64)))


@pytest.fixture
def on_ones(tmp_path):
    np.savez(tmp_path / "net.inputs.npz", x=np.ones((2, 64)))


def test_labels_that_rounding_decides(saved, on_ones):
    timed(saved(LABELS, w=TIED))


def test_a_classifiers_tie_may_go_either_way(saved, monkeypatch):
    path = saved(
        "(float[N, 1] x) => (int64[N] y, float[N, 3] p) { y, p = ai.onnx.ml.LinearClassifier<"
        "classlabels_ints=[0, 1, 2], coefficients=[1.0, 1.0, 1.0], intercepts=[1.0, 1.0, 0.0]>(x) }"
    )
    label = 1
    plant(monkeypatch, lambda name, value: np.full_like(value, label) if name == "y" else value)
    timed(path)
    label = 2
    with pytest.raises(CheckFailed, match="LinearClassifier node 'y' is wrong"):
        timed(path)


def test_a_graph_that_amplifies_rounding(saved):
    assert "operator by operator" in notes(timed(saved(CHAOTIC, w=normal(64, 64) * 1e5)))


def test_a_graph_whose_right_answers_differ_wholly_is_refused(saved, monkeypatch):
    plant(monkeypatch, scaling("y", -1), only_timed=True)
    with pytest.raises(DlbenchError, match="ill-conditioned"):
        timed(saved(CHAOTIC, w=normal(64, 64) * 1e7))


@pytest.mark.parametrize(
    ("every", "steps", "is_right"), [(1000, 1, True), (2, 1, False), (1000, 9, False)]
)
def test_few_quantised_values_may_be_one_step_off(saved, monkeypatch, every, steps, is_right):
    def change(name, value):
        if name == "y":
            value.flat[::every] += steps
        return value

    plant(monkeypatch, change)
    graph = "(float[N, 4096] x) => (uint8[N, 4096] y) { e = Tanh(x) y = QuantizeLinear(e, s, z) }"
    with nullcontext() if is_right else pytest.raises(CheckFailed, match="QuantizeLinear node"):
        timed(saved(graph, s=np.float32(0.01), z=np.uint8(128)))


def test_a_quantised_graph(saved):
    graph = """(float[N, 4096] x) => (float[N, 4096] y) {
        e = Tanh(x) q = QuantizeLinear(e, s, z) y = DequantizeLinear(q, s, z) }"""
    timed(saved(graph, 13, s=np.float32(0.01), z=np.uint8(128)))


def test_a_quantised_graph_of_an_older_opset(saved):
    graph = """(float[N, 64] x) => (float[N, 64] y) {
        q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }"""
    timed(saved(graph, 13, s=np.float32(0.01), z=np.uint8(128)))


def test_external_data(tmp_path):
    path, data = tmp_path / "net.onnx", tmp_path / "weights.bin"
    model = model_of(CHAOTIC, w=normal(64, 64) * 1e5)
    onnx.save(model, path, save_as_external_data=True, location=data.name)
    assert timed(path).parameters == 64 * 64
    data.write_bytes(data.read_bytes()[:100])
    with pytest.raises(DlbenchError, match=r"weights\.bin, which is cut short"):
        timed(path)
    data.unlink()
    with pytest.raises(DlbenchError, match=r"weights\.bin, which is missing"):
        timed(path)


def test_external_data_behind_links_as_in_hugging_faces_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir()
    snapshot.mkdir()
    model = model_of(CHAOTIC, w=normal(64, 64) * 1e5)
    onnx.save(model, blobs / "net.onnx", save_as_external_data=True, location="weights.bin")
    for name in "net.onnx", "weights.bin":
        (snapshot / name).symlink_to(blobs / name)
    timed(snapshot / "net.onnx")


def test_dtypes_that_numpy_lacks(saved):
    with pytest.raises(DlbenchError, match="takes x as bfloat16"):
        timed(saved("(bfloat16[N] x) => (float[N] y) { y = Cast<to=1>(x) }"))
    with pytest.raises(DlbenchError, match="returns y as bfloat16"):
        timed(saved("(float[N] x) => (bfloat16[N] y) { y = Cast<to=16>(x) }"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"PK\x03\x04 a checkpoint", "in another format"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (model_of(DENSE, w=normal(64, 64)).SerializeToString()[:500], "cut short"),
    ],
    ids=["empty", "zip", "pointer", "truncated"],
)
def test_a_file_that_is_no_model(tmp_path, content, message):
    (tmp_path / "net.onnx").write_bytes(content)
    with pytest.raises(DlbenchError, match=message):
        timed(tmp_path / "net.onnx")


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = own.Unknown(x)", "cannot load net.onnx: .*Unknown"),
        ("y = com.microsoft.QuickGelu(x)", "evaluator has no com.microsoft.QuickGelu"),
        ("y = Sqrt(x)", "returns NaN, which starts at Sqrt node 'y'"),
        ("p = Sigmoid(x) y = Bernoulli(p)", "Bernoulli node 'y' is random"),
        ("y = Dropout(x, half, yes)", "in training mode"),
        ("y = Slice(x, zero, zero)", "nothing to compare"),
    ],
)
def test_refusals_name_their_cause(saved, nodes, message):
    graph = f"(float[N, 64] x) => (float[M, 64] y) {{ {nodes} }}"
    with pytest.raises(DlbenchError, match=message):
        timed(saved(graph, half=np.float32(0.5), yes=True, zero=[0]))


def test_the_command_gives_no_advice_that_does_not_apply(project):
    graph = "(float[N, 4] x) => (float[N, 4] y) { y = own.Unknown(x) }"
    onnx.save(model_of(graph), project.path / "net.onnx")
    project.pytester.makepyfile(
        test_it="""
        import pytest

        @pytest.mark.dlbench(frameworks="onnxruntime", phases="forward")
        def test_it(dlbench, dl_model):
            dlbench(dl_model)
        """
    )
    outcome = project.run(None, "--dl-model=net.onnx")
    outcome.stdout.fnmatch_lines(["*cannot load net.onnx*", "Not timed."])
    outcome.stdout.no_fnmatch_line("*--dl-input*")


@pytest.mark.parametrize("only_timed", [False, True])
@pytest.mark.parametrize(
    ("graph", "change"),
    [
        (DENSE, scaling("y", 1.001)),
        (DENSE, scaling("y", np.nan)),
        (SOFTMAX, scaling("y", 1.001)),
        (NOISY, scaling("y", 1.001)),
        (LABELS, lambda name, y: y + 1 if name == "y" else y),
        (STRINGS, lambda name, y: y + "!"),
        (SPLIT, lambda name, y: [part * 2 for part in y]),
        (SPLIT, lambda name, y: y[1:]),
        (WORDS, lambda name, y: [part + "!" for part in y]),
    ],
    ids=["dense", "nan", "softmax", "random", "labels", "strings", "sequence", "short", "words"],
)
def test_a_wrong_output_is_caught(saved, monkeypatch, graph, change, only_timed):
    plant(monkeypatch, change, only_timed)
    with pytest.raises(CheckFailed, match="is wrong"):
        timed(saved(graph, w=normal(64, 64)))


def test_a_wrong_probability_in_a_map_is_caught(monkeypatch):
    def change(name, value):
        return [row | {0: row[0] + 0.01} for row in value] if name == "probabilities" else value

    plant(monkeypatch, change)
    with pytest.raises(CheckFailed, match=r"output\[1\]\[0\] is wrong"):
        timed(DATASETS / "logreg_iris.onnx")


def test_a_wrong_operator_behind_a_flat_output_is_caught_and_named(saved, monkeypatch):
    plant(monkeypatch, scaling("s", 1.01))
    with pytest.raises(CheckFailed, match="MatMul node 's' is wrong"):
        timed(saved(SOFTMAX, w=np.zeros((64, 64), np.float32) + np.eye(64, 1, dtype=np.float32)))


def test_a_mask_hides_no_wrong_score(saved, monkeypatch):
    plant(monkeypatch, lambda name, value: np.where(value > -1e3, value * 1.1, value))
    graph = "(float[N, 64] x) => (float[N, 64] y) { y = Add(x, mask) }"
    with pytest.raises(CheckFailed, match="is wrong"):
        timed(saved(graph, mask=np.float32([0, -1e9] * 32)))


def test_draws_from_another_distribution_are_caught(saved, monkeypatch):
    plant(monkeypatch, scaling("r", 2))
    with pytest.raises(DlbenchError, match="does not draw from its distribution"):
        timed(saved(NOISY))
