"""The layer suite, the command, the examples and the README's test."""

import re
import sys
from pathlib import Path

import pytest

from pytest_dlbench import cli

ROOT = Path(__file__).parents[1]
WORDS = "torch tensorflow jax numpy onnxruntime cpu cuda "
WORDS += "fp32 tf32 fp16 bf16 autocast forward backward train"


def dlbench(project, *arguments):
    return project.pytester.run(sys.executable, "-m", "pytest_dlbench", *arguments)


@pytest.mark.parametrize(
    ("framework", "words", "passed"),
    [
        ("torch", "forward", 84),
        ("tensorflow", "forward", 82),
        # It compiles every drawn shape, so few layers are tried in half precision.
        ("jax", "forward and (fp32 or fp8 or softmax or layernorm)", 39),
    ],
    ids=["torch", "tensorflow", "jax"],
)
def test_every_layer_passes_its_check(project, framework, words, passed):
    options = f"--dl-framework={framework}", "--dl-check-only", "--dl-seed=0", "-k", words
    result = dlbench(project, "run", "layers", *options)
    assert result.ret == 0
    assert result.parseoutcomes()["passed"] == passed


def test_ids_are_the_checkouts_and_name_no_word_of_the_matrix_by_accident(project):
    lines = dlbench(
        project, "run", "--collect-only", "-q", "--dl-framework=torch", "--dl-all"
    ).outlines
    ids = [line for line in lines if "::" in line]
    assert "benches/layers/test_deepbench.py::test_conv3x3[stride1-torch-cpu-fp16-forward]" in ids
    for test in ids:
        name = re.sub(r"torch-cpu-\w+-\w+", "", test)
        assert not [word for word in WORDS.split() if word in name]


def test_a_layers_work_is_known(project):
    dlbench(
        project,
        "run",
        "layers",
        "-k",
        "dense and fp32",
        "--dl-framework=torch",
        "--benchmark-json=out.json",
    )
    forward, backward = (result["timing"] for result in project.results.values())
    for timing, products in ((forward, 1), (backward, 2)):
        work = {
            name: timing[f"{name}_per_second"] * timing["median"]["value"]
            for name in ("items", "flops", "bytes")
        }
        moved = 4 * (1024 + 1024 * 512 + 512 + 512)
        assert work == pytest.approx(
            {"items": 1, "flops": products * 2 * 1024 * 512, "bytes": moved}
        )
        assert timing["peak_memory"] >= products * 4 * 1024 * 500
    assert (
        project.history[0]["benchmarks"][0]["extra_info"]["dlbench"]["identity"]["size"] == "quick"
    )


def test_an_unknown_level_is_named(capsys):
    assert cli.main(["run", "layer"]) == 4
    assert "Did you mean 'layers'?" in capsys.readouterr().err


def test_running_with_no_framework_is_an_error(capsys, monkeypatch):
    monkeypatch.setattr(cli.run, "find_spec", lambda name: None)
    assert cli.main(["run"]) == 4
    assert "No framework is installed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("example", "passed"),
    [
        ("autograd_function", 5),
        pytest.param("custom_gradient", 2, id="tensorflow"),
        ("cpp_extension", 2),
        ("own_optimizer", 3),
        ("triton_kernel", 2),
    ],
)
def test_example(project, monkeypatch, example, passed):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")  # For ninja.
    file = ROOT / "examples" / f"test_{example}.py"
    project.run(None, file, subprocess=True).assert_outcomes(passed=passed)


def test_the_example_with_rivals_times_them_all(project, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # Compiling would take most of a minute.
    file = ROOT / "examples/test_rivals.py"
    project.run(None, file, "-k", "64", subprocess=True).assert_outcomes(passed=2)
    assert [len(result["timing"]["rivals"]) for result in project.results.values()] == [3, 3]
