"""`--dl-model hf:...` and `timm:...`."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from torch import nn

from pytest_dlbench import frameworks
from pytest_dlbench.benchmark import models
from pytest_dlbench.dims import timed_size
from pytest_dlbench.errors import DlbenchError, OutOfMemory
from pytest_dlbench.frameworks.torch import stock

TEST = """
    @pytest.mark.dlbench(phases="forward")
    def test_it(dlbench, dl_model):
        dlbench(dl_model.with_batch(3))
"""
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SMALL | {"vocab_size": 50, "intermediate_size": 16}
IMAGES = SMALL | {"image_size": 96, "patch_size": 32, "intermediate_size": 16}
T5 = {"model_type": "t5", "vocab_size": 50, "d_model": 16, "d_ff": 16, "num_layers": 1}


@pytest.fixture
def timm(monkeypatch):
    """A stand-in for the part of timm that is used."""
    layers = {
        "any_size": lambda: [nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.AdaptiveAvgPool2d(1)],
        "one_size": lambda: [nn.Flatten(), nn.Linear(80 * 80, 2)],
        "enormous": lambda: [nn.Linear(2**20, 2**20, bias=False)],
    }

    def create_model(name, pretrained):
        assert not pretrained
        model = nn.Sequential(*layers[name]())
        model.pretrained_cfg = {"input_size": (1, 80, 80)}
        return model

    stand_in = SimpleNamespace(
        is_model=layers.__contains__, list_models=lambda: list(layers), create_model=create_model
    )
    monkeypatch.setitem(sys.modules, "timm", stand_in)


@pytest.fixture
def configured(tmp_path):
    """Writes a config, and gives the name of its model."""
    pytest.importorskip("transformers")

    def write(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return f"hf:{tmp_path}"

    return write


def built(name, quick=True, sample=None):
    call = models.find(name, Path(), sample).load(frameworks.load("torch"), quick)
    return call.fn, [arg and tuple(map(timed_size, arg.dims)) for arg in call.args]


@pytest.mark.parametrize(
    ("name", "quick", "sample", "shape"),
    [
        ("any_size", True, None, (2, 1, 64, 64)),
        ("any_size", False, None, (16, 1, 80, 80)),
        ("any_size", True, (1, 70, 90), (2, 1, 70, 90)),
        ("one_size", True, None, (2, 1, 80, 80)),
    ],
)
def test_an_image_model_gets_images_that_it_takes(timm, name, quick, sample, shape):
    assert built(f"timm:{name}", quick, sample)[1] == [shape]


def test_a_library_model_needs_only_its_name(project, timm):
    assert project.run(TEST, "--dl-model=timm:any_size", "--dl-input=1x5x5").ret == 0
    [result] = project.results.values()
    assert result["identity"]["model"] == "timm:any_size"
    assert result["identity"]["inputs"] == {"input 0": "fp32[3, 1, 5, 5]"}


def test_what_cannot_work_is_refused_with_the_cause(timm):
    with pytest.raises(DlbenchError, match="Did you mean 'any_size'"):
        built("timm:any_sise")
    with pytest.raises(DlbenchError, match=r"does not take images of 1x5x5.*--dl-input"):
        built("timm:one_size", sample=(1, 5, 5))
    with pytest.raises(OutOfMemory, match="1,099,511,627,776 parameters"):
        built("timm:enormous")


@pytest.mark.parametrize(("name", "package"), [("hf:gpt2", "transformers"), ("timm:x", "timm")])
def test_a_missing_package_is_named(project, monkeypatch, name, package):
    monkeypatch.setitem(sys.modules, package, None)
    result = project.run(TEST, f"--dl-model={name}")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"*pip install {package}*"])


@pytest.mark.parametrize(
    ("config", "kind", "quick", "full"),
    [
        (TEXT | {"model_type": "llama"}, "LlamaForCausalLM", [(2, 16)], [(4, 1024)]),
        (
            TEXT | {"model_type": "roberta", "max_position_embeddings": 514},
            "RobertaForMaskedLM",
            [(2, 16)],
            [(4, 512)],
        ),
        (T5, "T5ForConditionalGeneration", [(2, 16), None, (2, 16)], [(4, 1024), None, (4, 1024)]),
        (
            IMAGES | {"model_type": "vit", "architectures": ["ViTForImageClassification"]},
            "ViTForImageClassification",
            [(2, 3, 96, 96)],
            [(16, 3, 96, 96)],
        ),
        (
            {"model_type": "clip", "text_config": TEXT, "vision_config": IMAGES},
            "CLIPModel",
            [(2, 16), (2, 3, 96, 96)],
            [(4, 64), (4, 3, 96, 96)],
        ),
    ],
)
def test_each_kind_of_config_gets_its_class_and_inputs(configured, config, kind, quick, full):
    name = configured(config)
    model, shapes = built(name)
    assert (type(model).__name__, shapes, built(name, quick=False)[1]) == (kind, quick, full)


def test_an_encoder_decoder_is_checked_and_timed(project, configured):
    assert project.run(TEST, f"--dl-model={configured(T5)}", "--dl-input=5").ret == 0
    [result] = project.results.values()
    assert list(result["identity"]["inputs"].values()) == ["int64[3, 5]"] * 2


def test_no_code_that_a_config_names_is_run(configured, tmp_path):
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    with pytest.raises(DlbenchError, match="runs no code from the hub"):
        built(configured(code | {"model_type": "own"}))
    known = {"model_type": "llama", "attn_implementation": "someone/kernel", "dtype": "float16"}
    model, _ = built(configured(TEXT | code | known))
    assert (model.config._attn_implementation, str(model.dtype)) == ("sdpa", "torch.float32")


def test_with_no_network_a_name_is_refused_at_once(monkeypatch, tmp_path):
    pytest.importorskip("transformers")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(DlbenchError, match="the hub cannot be reached"):
        built("hf:distilbert/distilgpt2")
    with pytest.raises(DlbenchError, match=r"There is no file .*absent"):
        built("hf:./absent")


def test_a_reason_on_the_next_line_of_an_error_is_kept():
    error = ValueError("Validation failed:\n    The width is negative.\nSee the manual.")
    assert stock.brief(error) == "ValueError: Validation failed: The width is negative"
