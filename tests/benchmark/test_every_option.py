"""Each option against each kind of benchmark: it has its effect, or it is refused in words."""

import inspect
import re
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from xml.etree import ElementTree

import pytest

from pytest_dlbench import Dlbench
from pytest_dlbench.plugin.marker import Marker
from tests import causal_model

SUITE = """
from causal_model import VOCABULARY, CausalModel
import torch.distributed as dist
from pytest_dlbench import Recipe, compressors, datasets, optimizers, schemes, zoo

pytestmark = pytest.mark.dlbench(**{marker})
KEYWORDS = {keywords}
NETWORK = zoo.Chain(zoo.Dense(8, 8), zoo.Relu(), zoo.Dense(8, 4))
SAMPLES = Input(Dim("batch", 4), 8, grad=False)
DATA = datasets.synthetic(shape=(8,))
TRAINING = dict(batch=4, epoch_size=16)

def mark(phases, **more):
    return pytest.mark.dlbench(phases=phases, **more)

def keywords(rival):
    return {{name: rival if name == "rival" else value for name, value in KEYWORDS.items()}}

def cast(fn):
    return (lambda x: fn(x).bfloat16()) if "output_dtype" in KEYWORDS else fn

def layers():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4))

def language_model():
    model = CausalModel()
    model.head.forward = cast(model.head.forward)
    return model

def total(x):
    x = x.clone()
    dist.all_reduce(x)
    return x

@mark("forward")
def test_function(dlbench):
    dlbench(cast(torch.sin), X, reference=torch.sin, **keywords(torch.sin))

@mark(["forward", "backward"] if "order" in KEYWORDS else "forward")
def test_model(dlbench):
    dlbench(cast(layers()), SAMPLES, **{{"model": True}} | keywords(layers()))

@mark("train")
def test_step(dlbench):
    network = layers()
    dlbench(cast(network), SAMPLES, reference=network, **keywords(layers()))

@mark("decode")
def test_decoding(dlbench):
    tokens = Input(Dim("batch", 2), Dim("seq", 5), integers=VOCABULARY)
    dlbench(language_model(), tokens, **keywords(language_model()))

@mark("train")
def test_fit(dlbench):
    dlbench.fit(NETWORK, DATA, **TRAINING, **KEYWORDS)

@mark("train")
def test_optimizer(dlbench):
    dlbench.optimizer(optimizers.Sgd(), X, **keywords(optimizers.Sgd()))

@mark("forward")
def test_transfer(dlbench):
    dlbench.transfer("host_to_device", 4096)

@mark("forward", ranks=2)
def test_function_on_ranks(dlbench):
    dlbench(cast(total), X, reference=lambda x: x.sum(0), **keywords(total))

@mark("forward", ranks=2)
def test_collective(dlbench):
    dlbench.collective("allreduce", 4096, **KEYWORDS)

@mark("train", ranks=2)
def test_scheme(dlbench):
    dlbench.scheme(schemes.Ddp(), NETWORK, shape=(8,), batch=4, **KEYWORDS)

@mark("train", ranks=2)
def test_compressor(dlbench):
    dlbench.scheme(compressors.Fp16(), NETWORK, shape=(8,), batch=4, **KEYWORDS)
"""
# Each kind of benchmark, and the method that takes its keywords.
KINDS = {
    "function": Dlbench.__call__,
    "model": Dlbench.__call__,
    "step": Dlbench.__call__,
    "decoding": Dlbench.__call__,
    "fit": Dlbench.fit,
    "optimizer": Dlbench.optimizer,
    "transfer": Dlbench.transfer,
    "function_on_ranks": Dlbench.__call__,
    "collective": Dlbench.collective,
    "scheme": Dlbench.scheme,
    "compressor": Dlbench.scheme,
}
WITHOUT_LAYERS = ("function", "optimizer", "transfer", "function_on_ranks", "collective")


@dataclass
class Run:
    """Options that go together in one run. Each has a test of its effect on a saved result.

    `refused` has the kinds that refuse them, with words from the reason.
    """

    effects: dict[str, Callable[[dict], object]]
    flags: tuple[str, ...] = ()
    marker: dict = field(default_factory=dict)
    keywords: str = "{}"
    refused: dict[str, str] = field(default_factory=dict)


def timing(name):
    return lambda result: result["timing"][name]


def condition(name, value):
    return lambda result: result["timing"]["conditions"][name] == value


def has_layers_or_says_why(result):
    return bool(result["layers"]) != ("layers" in result["missing"])


def has_roofline_or_says_why(result):
    has_work = result["timing"]["flops_per_second"] or result["timing"]["bytes_per_second"]
    if has_work and result["identity"]["scheme"] != "allreduce":
        return result["roofline"]["share"] > 0
    return result["roofline"] is None and result["missing"]["roofline"]


def first_measurement(result):
    return result["timing"]["measurements"][0]


RUNS = [
    Run(
        {
            "--dl-trace": lambda result: Path(result["trace"]).stat().st_size,
            "--dl-layers": has_layers_or_says_why,
            "--dl-sustain": lambda result: result["timing"]["sustained"]["seconds"] >= 0.05,
            "sustained": timing("sustained"),
            "--dl-threads": condition("threads", 1),
            "--dl-seed": lambda result: result["check"]["seed"] == 1,
            "--dl-max-time": lambda result: first_measurement(result)["stopped_by"] == "time",
            "--dl-target": lambda result: first_measurement(result)["stopped_by"] != "precision",
            "--dl-allocator": condition("allocator", "system"),
            "the roofline": has_roofline_or_says_why,
        },
        flags=(
            "--dl-trace=traces",
            "--dl-layers",
            "--dl-sustain=0.05",
            "--dl-threads=1",
            "--dl-target=1e-9",
            "--dl-allocator=system",
        ),
        marker={"sustained": True},
    ),
    Run(
        {"--dl-processes": lambda result: len(result["timing"]["measurements"]) == 2},
        flags=("--dl-processes=2",),
    ),
    Run(
        {"--dl-against": lambda result: result["verdict"]["ratio"]["value"] > 0},
        flags=("--dl-against=HEAD", "--dl-max-slowdown=100000%", "--dl-threads=1"),
    ),
    Run(
        {"min_speedup": timing("rival")},
        marker={"min_speedup": 1e-3},
        refused={kind: "sets min_speedup" for kind in KINDS if kind != "compressor"},
    ),
    Run(
        {"modes": lambda result: result["identity"]["mode"] == "eager"},
        marker={"modes": ["eager"]},
        refused={
            "function_on_ranks": "runs as it is",
            "collective": "runs as it is",
            "scheme": "usual mode",
            "compressor": "usual mode",
        },
    ),
    Run(
        {"rival": timing("rival")},
        marker={"min_speedup": 1e-3},
        keywords="dict(rival=True)",
        refused={"function_on_ranks": "rival= does not apply"},
    ),
    Run(
        {
            "items": timing("items_per_second"),
            "flops": lambda result: result["flops"] == 1000 and result["roofline"]["flops_ceiling"],
            "bytes": lambda result: result["roofline"]["bandwidth_ceiling"],
            "parameters": lambda result: result["parameters"] == 7,
            "output_dtype": lambda result: "bf16" in result["identity"]["outputs"]["output"],
            "inplace": lambda result: result["check"],
        },
        keywords="""dict(
            items=4, flops=dict(forward=1000, train=1000, decode=1000),
            bytes=dict(forward=64, train=64, decode=64),
            parameters=7, output_dtype="bf16", inplace=["upstream"],
        )""",
    ),
    Run(
        {"percentiles": timing("percentiles")},
        keywords="dict(percentiles=True)",
        refused={"function_on_ranks": "percentiles= does not apply"},
    ),
    Run(
        {"model": lambda result: "each layer" in result["check"]["against"]},
        keywords="dict(model=True)",
        refused={"function_on_ranks": "model= does not apply"},
    ),
    Run(
        {"order": lambda result: result["check"]["order"] == 2},
        keywords="dict(order=2)",
        refused={
            "function": "order=2 needs a backward pass",
            "model": "checked to first order",
            "decoding": "checked to first order",
            "function_on_ranks": "order= does not apply",
        },
    ),
    Run(
        {
            "recipe": lambda result: (
                result["identity"]["phase"] != "train" or result["identity"]["recipe"]["clip"] == 9
            )
        },
        keywords="dict(recipe=Recipe(clip=9))",
        refused={"function_on_ranks": "recipe= does not apply"},
    ),
    Run({"check": lambda result: result["check"] is None}, keywords="dict(check=False)"),
]
# These have a test of their own below.
NEED_A_GPU = {"--dl-cache": "--dl-cache=cold", "--dl-energy": "--dl-energy"}
ELSEWHERE = {*NEED_A_GPU, "--dl-check-only", "tolerance", "reference", "kwargs"}
# These choose tests, files or limits, and never reach a benchmark. The last three are the marker's
# spellings of options above.
OUTSIDE_THE_LIFECYCLE = """
    --dl-framework --dl-device --dl-precision --dl-phase --dl-mode --dl-size --dl-model --dl-input
    --dl-data --dl-all --dl-ranks --dl-hosts --dl-ssh --dl-open-ports --dl-storage --dl-markdown
    --dl-save --dl-compare --dl-stored --dl-build --dl-at --dl-timeout --dl-strict
    --dl-max-slowdown --dl-max-memory-growth --dl-fresh-workers
    frameworks devices precisions phases models data by_default forward_only ranks hosts contest
    may_run_out_of_memory max_slowdown max_memory_growth
    max_time threads cache
""".split()  # noqa: SIM905


@pytest.fixture
def project(project):
    shutil.copy(causal_model.__file__, project.path)
    return project


def keywords_of(method):
    parameters = inspect.signature(method).parameters.values()
    return {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}


def run_kinds(project, kinds, *flags, marker=None, keywords="{}"):
    """Returns why each kind was skipped or failed, which is empty for one that passed."""
    project.write(SUITE.format(marker=marker or {}, keywords=keywords))
    for command in (
        "init -q",
        "add test_it.py causal_model.py",
        "-c user.name=a -c user.email=a@b commit -qm a",
    ):
        subprocess.run(["git", *command.split()], cwd=project.path, check=True)
    tests = [f"test_it.py::test_{kind}" for kind in kinds]
    # In a process of its own, since an earlier test may have pinned this one's allocator.
    project.run(None, *tests, "--junitxml=out.xml", *flags, subprocess=True)
    reasons = {}
    for case in ElementTree.parse(project.path / "out.xml").iter("testcase"):
        reasons[kind_of(case.get("name"))] = "".join(child.text or "" for child in case)
    return reasons


def kind_of(test_name):
    return re.match(r"test_(\w+)", test_name)[1]


@pytest.mark.parametrize("run", RUNS, ids=lambda run: next(iter(run.effects)).lstrip("-"))
def test_an_option_works_or_is_refused(project, run):
    used = keywords_of(Dlbench.__call__).intersection(run.effects)
    # Python refuses a keyword that a kind's method does not have.
    kinds = [kind for kind, method in KINDS.items() if used <= keywords_of(method)]
    reasons = run_kinds(project, kinds, *run.flags, marker=run.marker, keywords=run.keywords)
    assert list(reasons) == kinds
    assert {kind for kind in kinds if reasons[kind]} == set(run.refused), reasons
    for kind, words in run.refused.items():
        assert words in reasons[kind]
        assert "Traceback" not in reasons[kind]
    results = {kind_of(name): result for name, result in project.results.items()}
    assert set(results) == set(kinds) - set(run.refused)
    without_effect = [
        (option, kind)
        for option, has_effect in run.effects.items()
        for kind, result in results.items()
        if not has_effect(result)
    ]
    assert without_effect == []
    if "--dl-layers" in run.effects:
        assert {kind for kind in kinds if not results[kind]["layers"]} == set(WITHOUT_LAYERS)


def test_checking_alone_times_no_kind(project):
    reasons = run_kinds(project, KINDS, "--dl-check-only")
    assert reasons == dict.fromkeys(KINDS, "")
    assert not project.history


@pytest.mark.parametrize("option", NEED_A_GPU)
def test_an_option_for_gpus_is_refused_without_one(project, option):
    result = project.run(SUITE.format(marker={}, keywords={}), NEED_A_GPU[option])
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"*{option} needs a test on a GPU*"])


def test_layers_are_refused_when_no_benchmark_has_any(project):
    project.write(SUITE.format(marker={}, keywords={}))
    result = project.run(None, "--dl-layers", "-k", "optimizer or transfer")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stdout.fnmatch_lines(["--dl-layers needs a benchmark with layers*"])
    assert len(project.results) == 2


def test_on_ranks_another_dtype_needs_output_dtype_or_a_tolerance_as_in_one_process(project):
    source = """
    import torch.distributed as dist

    @pytest.mark.dlbench(ranks=2, phases="forward")
    @pytest.mark.parametrize("case", ["undeclared", "approximate", "not returned", "allowed"])
    def test_it(dlbench, case):
        def total(x, scale):
            x = x * scale
            dist.all_reduce(x)
            return x.double() if case == "undeclared" else x * 1.001

        tolerance = "1%" if case == "allowed" else None
        reference = lambda x, scale: scale * x.sum(0)
        dlbench(total, X, kwargs={"scale": 2}, reference=reference, tolerance=tolerance,
                output_dtype="bf16" if case == "not returned" else None)
    """
    result = project.run(source)
    result.assert_outcomes(passed=1, failed=3)
    result.stdout.fnmatch_lines(["*pass output_dtype='fp64'*", "*output is wrong*"])


def test_no_option_is_left_out(pytester):
    usage = pytester.runpytest("-h").stdout.str()
    flags = set(re.findall(r"--dl-[a-z]+(?:-[a-z]+)*\b(?!-)", usage))
    every = flags | {one.name for one in fields(Marker)} | keywords_of(Dlbench.__call__)
    tested = {option for run in RUNS for option in run.effects}
    assert every - tested - ELSEWHERE - set(OUTSIDE_THE_LIFECYCLE) == set()
    assert len(flags) > 30
