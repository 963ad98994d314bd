"""The manual's examples run, its commands parse, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from pytest_dlbench.cli import _COMMANDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.stem}-{name[1]}": source
    for page in PAGES
    for source in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    if "from_pretrained" not in source  # That needs transformers and a download.
    and (name := re.search(r"^def test_(\w+)", source, re.MULTILINE))
}
# For time. Other tests cover these.
LEFT_OUT = "tensorflow or jax or onnx or ranks4 or compile or (resnet and not forward)"
KERNELS = """
import torch

def rms_norm(x, w):
    return (x * (x.float().square().mean(-1, True) + 1e-6).rsqrt() * w).to(x.dtype)

native = eager = compiled = lambda x, w: torch.nn.functional.rms_norm(x, w.shape, w, 1e-6)
"""


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(project, monkeypatch, name):
    monkeypatch.syspath_prepend(ROOT / "benches/layers")
    # No verdict here may hang on real time.
    source = (
        EXAMPLES[name]
        .replace("4096", "64")
        .replace('"length", 1024', '"length", 8')
        .replace('"pages", 128', '"pages", 2')
        .replace("56, 56", "8, 8")
        .replace("min_speedup=1.5", "min_speedup=0.001")
    )
    project.pytester.makepyfile(test_example=source, my_kernels=KERNELS)
    outcome = project.run(None, "-k", f"not ({LEFT_OUT})")
    assert outcome.ret == 0
    assert outcome.parseoutcomes()["passed"]


def test_the_compressors_example_file_is_the_manuals():
    assert EXAMPLES["compressors-signs"] in (ROOT / "examples/test_compressor.py").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_option_and_command_is_in_the_reference_and_nothing_else_is_named(project):
    known = set(re.findall(r"--dl-[a-z-]*[a-z]", project.pytester.runpytest("--help").stdout.str()))
    named = {page.name: set(re.findall(r"--dl-[a-z-]*[a-z]", page.read_text())) for page in PAGES}
    assert named["reference.md"] == set().union(*named.values()) <= known
    assert len(known - named["reference.md"]) <= 2  # The help breaks some at a hyphen.
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in _COMMANDS if f"`dlbench {name}" not in reference] == []
