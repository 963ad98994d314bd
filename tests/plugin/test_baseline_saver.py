"""A partial run never replaces a fuller baseline, and a deleted test does not block saving."""

import shutil

import pytest

from pytest_dlbench.plugin import options

SUITE = """
    import os
    pytestmark = pytest.mark.dlbench(phases=["forward", "backward"])

    def test_a(dlbench):
        assert not os.environ.get("BREAK")
        dlbench(torch.sin, X, check=False)

    class TestGroup:
        @pytest.mark.skipif(bool(os.environ.get("ABSENT")), reason="a library is absent")
        @pytest.mark.parametrize("n", [1, 2])
        def test_b(self, dlbench, n):
            if os.environ.get("EXIT"):
                pytest.exit("enough", 0)
            dlbench(torch.sin, X, check=False)
"""
OTHER = """
import os, pytest, torch
from pytest_dlbench import Input
pytest.importorskip(os.environ.get("NEEDS", "torch"))

@pytest.mark.slow
@pytest.mark.dlbench(phases="forward")
def test_c(dlbench):
    dlbench(torch.sin, Input(4), check=False)
"""


@pytest.fixture
def save(project, monkeypatch):
    """Saves the whole suite. Each further call says whether it replaced that."""
    monkeypatch.setattr(options, "processes", lambda config: None)  # Workers are slow to start.
    project.pytester.makeini("[pytest]\nmarkers = slow")
    project.pytester.makepyfile(test_other=OTHER)
    baseline = project.path / ".benchmarks/dlbench/baselines/base.json"

    def run(*arguments, source=None):
        before = baseline.exists() and baseline.read_bytes()
        shutil.rmtree(project.path / "__pycache__", ignore_errors=True)
        outcome = project.run(source, "--dl-save=base", "--dl-max-time=0.002", *arguments)
        replaced = baseline.read_bytes() != before
        assert (outcome.ret == 0) == replaced
        assert ("was not replaced" in outcome.stdout.str()) != replaced
        return replaced

    assert run(source=SUITE)
    return run


def test_a_selection_does_not_replace_it(save):
    for arguments in (
        ["-k", "not test_b"],
        ["-m", "not slow"],
        ["--deselect=test_it.py::test_a"],
        ["--ignore=test_other.py"],
        ["--dl-phase=forward"],
        ["test_it.py"],
        ["test_it.py::test_a", "test_other.py"],
    ):
        assert not save(*arguments), arguments
    assert save()


@pytest.mark.parametrize("arguments", [["--lf"], ["--lf", "test_it.py", "test_other.py"]])
def test_the_last_failed_do_not_replace_it(project, save, monkeypatch, arguments):
    with monkeypatch.context() as broken:
        broken.setenv("BREAK", "1")
        project.run(None)
    assert not save(*arguments)


def test_what_is_skipped_here_or_never_reached_is_not_dropped(save, monkeypatch):
    for variable in ("ABSENT", "NEEDS", "EXIT"):
        with monkeypatch.context() as changed:
            changed.setenv(variable, "no_such_library")
            assert not save("test_other.py", "test_it.py"), variable


def test_a_device_or_an_option_that_this_run_lacks_is_not_dropped(project, save):
    baseline = project.path / ".benchmarks/dlbench/baselines/base.json"
    whole = baseline.read_text()
    baseline.write_text(whole.replace("-cpu-", "-cuda0-").replace('"cpu"', '"cuda0"'))
    assert not save()
    baseline.write_text(whole)
    sustained = SUITE + "\n    test_a = pytest.mark.dlbench(sustained=True)(test_a)"
    assert save("--dl-sustain=0.02", source=sustained)
    assert not save()


def test_what_was_deleted_renamed_or_retired_does_not_block_it(project, save):
    source = SUITE
    for old, new in (
        ("test_a", "test_renamed"),
        ("[1, 2]", "[1]"),
        (', "backward"', ""),
        ("TestGroup", "TestRenamed"),
        ("    def test_renamed", "    @pytest.mark.skip\n    def test_renamed"),
    ):
        source = source.replace(old, new)
        assert save(source=source), new
    (project.path / "test_other.py").unlink()
    assert save()
