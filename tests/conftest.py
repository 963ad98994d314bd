import json
import random
import signal
import sys
from textwrap import dedent

import pytest
from _pytest.pytester import SysModulesSnapshot

HEADER = """\
import pytest
import torch
import torch.nn.functional as F
from pytest_dlbench import Dim, Input

X = Input(Dim("rows", 8), Dim("width", 16))


class Wrong(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.saved_tensors[0].cos() * 1.5

"""


class QuickMachineInfo:
    """py-cpuinfo takes a second."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_benchmark_generate_machine_info(self):
        return {"node": "test"}


class Project:
    """A user's project with one test file."""

    def __init__(self, pytester):
        self.pytester, self.path = pytester, pytester.path

    def write(self, source):
        self.pytester.makepyfile(test_it=HEADER + dedent(source))

    def run(self, source=None, *options, subprocess=False):
        if source is not None:
            self.write(source)
        options = ("--benchmark-json=out.json", "--dl-max-time=0.02", "--dl-seed=1", *options)
        if subprocess:
            return self.pytester.runpytest_subprocess(*options)
        return self.pytester.runpytest_inprocess(
            *options, plugins=[QuickMachineInfo()], no_reraise_ctrlc=True
        )

    def ids(self, source, *options):
        lines = self.run(source, "--collect-only", "-q", *options).outlines
        return [line.partition("::")[2] for line in lines if line.startswith("test_it.py::")]

    @staticmethod
    def read(path):
        return json.loads(path.read_text(), parse_constant=pytest.fail)

    @property
    def entries(self):
        return {entry["name"]: entry for entry in self.read(self.path / "out.json")["benchmarks"]}

    @property
    def results(self):
        return {name: entry["extra_info"]["dlbench"] for name, entry in self.entries.items()}

    @property
    def history(self):
        return [self.read(path) for path in sorted(self.path.glob(".benchmarks/dlbench/*.json"))]


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_reaches_children():
    """A shell starts a background job with SIGINT ignored, and every child would inherit that."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture(autouse=True)
def _same_weights_in_every_run():
    random.seed(0)  # Keras's initializers draw their seeds from it.
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture
def project(request, monkeypatch, tmp_path_factory):
    def forget_the_project(snapshot):
        # pytester would unload every module that a run imported, which frameworks do not survive.
        for name, module in list(sys.modules.items()):
            file = vars(module).get("__file__") if hasattr(module, "__dict__") else None
            if str(file).startswith(str(tmp_path_factory.getbasetemp())):
                del sys.modules[name]

    monkeypatch.setattr(SysModulesSnapshot, "restore", forget_the_project)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    return Project(request.getfixturevalue("pytester"))
