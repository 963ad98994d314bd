"""`dl_model` and the options around it, as a user meets them."""

import json
from pathlib import Path

import numpy as np
import pytest

from pytest_dlbench import frameworks
from pytest_dlbench.benchmark import models
from pytest_dlbench.dims import timed_size
from pytest_dlbench.errors import CannotRun, DlbenchError

ZOO = """
    @pytest.mark.dlbench(
        precisions=["fp32", "bf16"], phases="forward", by_default=["lstm-fp32", "fcn5"]
    )
    def test_it(dlbench, dl_model):
        dlbench(dl_model)
"""
NETS = """
from torch import nn

def build():
    return nn.Sequential(*(nn.Conv2d(3, 3, 1) for _ in range(8)), nn.Flatten(), nn.LazyLinear(5))
"""


def short(ids):
    return {name[8:-1].replace("-torch-cpu", "").removesuffix("-forward") for name in ids}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], "fcn5-fp32 fcn5-bf16 lstm-fp32"),
        (["--dl-model=vgg16"], "vgg16-fp32"),
        (["--dl-precision=bf16"], "fcn5-bf16 lstm-bf16"),
        (["-k", "resnet152 and fp32"], "resnet152-fp32"),
        (["-k", "GPT2-torch-cpu-bf16"], "gpt2-bf16"),
        (["-k", "not vgg and not (lstm or vit)"], "fcn5-fp32 fcn5-bf16"),
        (["-k", "not (not vit or bf16)"], "vit-fp32"),
        (["test_it.py::test_it[vit-torch-cpu-bf16-forward]"], "vit-bf16"),
    ],
)
def test_what_is_named_runs_though_it_is_outside_the_default(project, options, expected):
    assert short(project.ids(ZOO, *options)) == set(expected.split())


def test_everything_is_one_option_away(project):
    project.run(ZOO, "--collect-only").stdout.fnmatch_lines(["dlbench: 35 more * --dl-all*"])
    assert len(project.ids(ZOO, "--dl-all")) == 38


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet5O", "*Unknown model 'resnet5O'. Did you mean 'resnet5*"),
        ("absent:build", "*cannot be made: ModuleNotFoundError*"),
        ("nets:absent", "*cannot be made: AttributeError*"),
        ("absent.onnx", "*There is no file *absent.onnx*"),
    ],
)
def test_a_model_that_is_not_there_is_an_error(project, name, message):
    project.pytester.makepyfile(nets=NETS)
    result = project.run(ZOO, f"--dl-model={name}")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([message])


def test_the_users_own_model_with_its_layers_a_trace_and_percentiles(project):
    project.pytester.makepyfile(nets=NETS)
    source = """
        @pytest.mark.dlbench(phases="all")
        def test_it(dlbench, dl_model):
            dlbench(dl_model.with_batch(4), percentiles=True)
    """
    options = "--dl-model=nets:build", "--dl-input=3x8x8", "--dl-layers", "--dl-trace=traces"
    outcome = project.run(source, *options)
    outcome.assert_outcomes(passed=3, deselected=57)
    outcome.stdout.fnmatch_lines(["*1,061 parameters", "*latency: p50 *, p90 *, p99 *"])
    convolution, dense = 2 * 4 * 64 * 9, 2 * 4 * 192 * 5
    forward = 8 * convolution + dense
    flops = [forward, 2 * forward - convolution, 3 * forward - convolution]
    assert [result["flops"] for result in project.results.values()] == flops
    for result in project.results.values():
        timing = result["timing"]
        [measurement] = timing["measurements"]
        assert (measurement["calls_per_sample"], len(measurement["samples"]) >= 100) == (1, True)
        assert timing["percentiles"]["p90"] == np.percentile(measurement["samples"], 90)
        assert timing["items_per_second"] * timing["median"]["value"] == pytest.approx(4)
        assert {layer["name"] for layer in result["layers"]} >= set(map(str, range(10)))
        events = json.loads((project.path / result["trace"]).read_text())["traceEvents"]
        assert any("conv" in event.get("name", "").lower() for event in events)


@pytest.mark.parametrize("recorded", [True, False])
def test_running_out_of_memory_is_an_outcome_only_where_the_test_says_so(
    project, monkeypatch, recorded
):
    monkeypatch.setattr("pytest_dlbench.benchmark.memory_limits.available_memory", lambda: 10**9)
    source = f"""
        @pytest.mark.dlbench(phases="forward", may_run_out_of_memory={recorded})
        @pytest.mark.parametrize("batch", [2, 10**6])
        def test_it(dlbench, dl_model, batch):
            dlbench(dl_model.with_batch(batch))
    """
    outcomes = project.run(source, "--dl-model=alexnet_cifar").parseoutcomes()
    assert (outcomes["passed"], outcomes["skipped" if recorded else "failed"]) == (1, 1)
    for run in (project.history[0], project.read(project.path / "out.json")):
        assert ["1000000" in entry["fullname"] for entry in run["dlbench"]["out_of_memory"]] == [
            True
        ] * recorded


def test_an_onnx_file(project):
    pytest.importorskip("onnxruntime")
    from onnx import TensorProto, helper, numpy_helper

    def save(name, shape):
        x, y = (
            helper.make_tensor_value_info(n, TensorProto.FLOAT, s)
            for n, s in (("x", shape), ("y", ["n", 3]))
        )
        weight = numpy_helper.from_array(np.arange(12, dtype=np.float32).reshape(4, 3), "w")
        graph = helper.make_graph(
            [helper.make_node("MatMul", ["x", "w"], ["y"])], "g", [x], [y], [weight]
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
        (project.path / name).write_bytes(model.SerializeToString())

    save("fixed.onnx", ["n", 4])
    save("open.onnx", ["n", "width"])
    (project.path / "damaged.onnx").write_text("not a model")
    source = """
        @pytest.mark.dlbench(frameworks="onnxruntime", phases="forward")
        def test_it(dlbench, dl_model):
            dlbench(dl_model)
    """
    outcome = project.run(source, "--dl-model=fixed.onnx,open.onnx,damaged.onnx")
    outcome.stdout.fnmatch_lines(["*Give it as --dl-input N.", "*damaged.onnx is not a valid*"])
    [result] = project.results.values()
    assert (result["parameters"], result["identity"]["inputs"]) == (12, {"input 0": "fp32[2, 4]"})
    assert "memory pool" in result["timing"]["missing"]["peak_memory"]


def test_tensorflow_keras_applications_are_found_in_any_letter_case_and_counted(project):
    source = """
        @pytest.mark.dlbench(frameworks="tensorflow", phases="forward")
        def test_it(dlbench, dl_model):
            dlbench(dl_model)
    """
    assert project.run(source, "--dl-model=keras:mobilenet").ret == 0
    [result] = project.results.values()
    assert result["parameters"] == 4_231_976
    # The paper's 569 million multiply-adds are at 224×224, and this is 96×96.
    assert result["flops"] / 2 / 2 == pytest.approx(568e6 * (96 / 224) ** 2 + 1e6, rel=0.01)


def test_an_input_shape_that_nothing_would_use_is_refused(project):
    result = project.run(ZOO, "--dl-model=resnet18", "--dl-input=3x32x32")
    result.stderr.fnmatch_lines(["*--dl-input is for your own model*"])


def test_jax_takes_the_thread_count(project):
    pytest.importorskip("jax")
    source = """
        @pytest.mark.dlbench(frameworks="jax", phases="forward")
        def test_it(dlbench):
            dlbench(lambda x: x * x, Input(4), check=False)
    """
    assert project.run(source, "--dl-threads=3", subprocess=True).ret == 0
    assert [r["timing"]["conditions"]["threads"] for r in project.results.values()] == [3]


DECODERS = """
    @pytest.mark.dlbench(models="decoders", phases="decode")
    def test_it(dlbench, dl_model):
        dlbench(dl_model.with_prompt(4))
"""


def test_a_test_for_decoders_is_offered_no_other_model(project):
    assert short(project.ids(DECODERS)) == {f"{m}-fp32-decode" for m in ("gpt2", "llama", "moe")}
    project.pytester.makepyfile(nets=NETS)
    result = project.run(DECODERS, "--dl-model=nets:build")
    result.stderr.fnmatch_lines(["*nets:build cannot run: no selected test takes it*"])


@pytest.mark.parametrize(("kind", "may_decode"), [("gpt2", True), ("bert", False), ("t5", False)])
def test_only_a_causal_architecture_is_taken_for_a_decoder(tmp_path, kind, may_decode):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    assert models.find(f"hf:{tmp_path}", tmp_path, None).may_decode is may_decode


def test_a_prompt_has_to_leave_a_position_to_decode():
    adapter, gpt2 = frameworks.load("torch"), models.find("gpt2", Path(), None)
    (tokens,) = gpt2.with_batch(3).with_prompt(1023).call(adapter).args
    assert [timed_size(dim) for dim in tokens.dims] == [3, 1023]
    with pytest.raises(CannotRun, match="gpt2 has only 1024 positions"):
        gpt2.with_prompt(1024).call(adapter)
    with pytest.raises(CannotRun, match="lstm is not a causal language model"):
        models.find("lstm", Path(), None).with_prompt(4).call(adapter)
    with pytest.raises(DlbenchError, match="takes a number of tokens"):
        gpt2.with_prompt(0)
