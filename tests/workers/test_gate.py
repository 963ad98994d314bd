"""The gate from end to end. Workloads sleep, and differ tenfold, so no verdict hangs on noise."""

import os
import signal
import subprocess
import sys
import time
from textwrap import dedent
from xml.etree import ElementTree

import psutil
import pytest

SUITE = """
    import pytest
    import torch
    from pytest_dlbench import Input
    import kernels

    pytestmark = pytest.mark.dlbench(phases=["forward"], max_slowdown="100%")

    def test_steady(dlbench):
        dlbench(lambda: kernels.work(1), check=False)

    def test_changing(dlbench):
        dlbench(lambda: kernels.work(kernels.MILLISECONDS), check=False)
"""
KERNELS = """
import time
MILLISECONDS = {}
def work(milliseconds):
    time.sleep(milliseconds / 1000)
"""


class Repository:
    def __init__(self, project):
        self.project, self.path = project, project.path
        self.git("init", "-q")
        self.write(".gitignore", "*\n!*/\n!*.py\n!.gitignore\n")

    def git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=self.path, text=True)

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(dedent(text))

    def commit(self):
        self.git("add", "-A")
        self.git("commit", "-qm", "A commit")

    def run(self, *options):
        return self.project.run(None, *options)

    @property
    def outcomes(self):
        results = self.project.results.items()
        found = {name: result["verdict"] for name, result in results}
        untimed = self.project.read(self.path / "out.json")["dlbench"]["verdicts"]
        found |= {entry["fullname"].partition("::")[2]: entry["verdict"] for entry in untimed}
        return {name.partition("[")[0]: verdict["outcome"] for name, verdict in found.items()}


@pytest.fixture
def repository(project):
    made = Repository(project)
    made.write("test_it.py", SUITE)
    made.write("kernels.py", KERNELS.format(1))
    made.commit()
    return made


def test_a_slowdown_fails_its_own_test_and_nothing_of_the_users_is_touched(repository):
    repository.run("--dl-save=main").stdout.fnmatch_lines(["Saved as baseline main."])
    baseline = repository.path / ".benchmarks/dlbench/baselines/main.json"
    saved = baseline.read_bytes()
    repository.write("kernels.py", KERNELS.format(10))

    def state():
        index = (repository.path / ".git/index").read_bytes()
        return index, repository.git("show-ref"), repository.git("worktree", "list")

    before = state()
    options = "--dl-compare=main", "--dl-save=main", "--junitxml=out.xml", "--dl-markdown=out.md"
    result = repository.run(*options)
    result.assert_outcomes(passed=1, failed=1)
    assert repository.outcomes == {"test_steady": "same", "test_changing": "slower"}
    as_reached = "*F *test_changing?torch-cpu-fp32-forward?: slower *(* to *)"
    result.stdout.fnmatch_lines([as_reached, "*FAILURES*"])
    result.stdout.fnmatch_lines(["Baseline main was not saved*", "Against*side by side*"])
    [failure] = ElementTree.parse(repository.path / "out.xml").iter("failure")
    assert "× the time" in failure.text
    assert "the limit is 100%" in failure.text
    assert "**slower**" in (repository.path / "out.md").read_text()
    assert (state(), baseline.read_bytes()) == (before, saved)
    assert not [
        child for child in psutil.Process().children() if "plugin.worker" in str(child.cmdline())
    ]


EDITABLE_HOOK = """
import importlib.util, sys
class Finder:
    def find_spec(self, name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, {!r}) if name == "kernels" else None
sys.meta_path.append(Finder())
"""


@pytest.mark.parametrize("install", ["path entry", "import hook"])
def test_an_editable_src_layout_is_not_compared_with_itself(
    repository, monkeypatch, tmp_path, install
):
    (repository.path / "kernels.py").unlink()
    repository.write("src/kernels.py", KERNELS.format(1))
    repository.commit()
    repository.write("src/kernels.py", KERNELS.format(10))
    source = repository.path / "src"
    hook = EDITABLE_HOOK.format(str(source / "kernels.py"))
    (tmp_path / "sitecustomize.py").write_text(
        hook if install == "import hook" else f"import sys\nsys.path.append({str(source)!r})"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    repository.project.run(None, "--dl-against=HEAD", "-k", "changing", subprocess=True)
    assert repository.outcomes == {"test_changing": "slower"}


def test_code_that_still_comes_from_the_working_tree_fails(repository):
    sneaky = f"""
import importlib.util, sys
spec = importlib.util.spec_from_file_location("kernels", {str(repository.path / "kernels.py")!r})
kernels = sys.modules["kernels"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(kernels)
"""
    repository.write("test_it.py", dedent(SUITE).replace("import kernels", sneaky))
    repository.commit()
    result = repository.run("--dl-against=HEAD", "-k", "steady")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*did not run its own code: it loaded *kernels.py*"])


def test_each_side_is_built_in_a_copy(repository):
    repository.write("kernels.py", KERNELS.format("__import__('built').MILLISECONDS"))
    repository.write("build.py", "open('built.py', 'w').write('MILLISECONDS = 1')")
    repository.commit()
    repository.write("build.py", "open('built.py', 'w').write('MILLISECONDS = 10')")
    repository.write(".git/info/exclude", "")
    repository.write("built.py", "MILLISECONDS = 1")
    repository.run("--dl-against=HEAD", "--dl-build=python build.py", "-k", "changing")
    assert repository.outcomes == {"test_changing": "slower"}
    assert (repository.path / "built.py").read_text() == "MILLISECONDS = 1"
    failed = repository.run("--dl-against=HEAD", "--dl-build=echo no compiler; exit 3")
    failed.stderr.fnmatch_lines(["*--dl-build failed*exit status 3*", "no compiler"])


def test_another_environment(repository, tmp_path):
    other = tmp_path / "python"
    other.write_text(f'#!/bin/sh\nSLOWNESS=10 exec {sys.executable} "$@"\n')
    other.chmod(0o755)
    repository.write(
        "kernels.py", KERNELS.format("int(__import__('os').environ.get('SLOWNESS', 1))")
    )
    result = repository.run(f"--dl-against={other}", "-k", "changing")
    assert repository.outcomes == {"test_changing": "faster"}
    result.stdout.fnmatch_lines(["*the baseline is stale*"])


RENAMED_AND_RESHAPED = """
    import pytest, torch
    from pytest_dlbench import Input
    pytestmark = pytest.mark.dlbench(phases=["forward"])
    def test_{}(dlbench):
        dlbench(torch.sin, Input(4))
    def test_shaped(dlbench):
        dlbench(torch.sin, Input({}))
    def test_plain_argument(dlbench):
        dlbench(torch.pow, Input(4), {})
"""


def test_stored_numbers_of_other_shapes_or_arguments_are_not_used(repository):
    repository.write("test_it.py", RENAMED_AND_RESHAPED.format("before", 4, 2))
    repository.run("--dl-save=main", "--dl-processes=1")
    repository.write("test_it.py", RENAMED_AND_RESHAPED.format("afterwards", 8, 3))
    result = repository.run("--dl-compare=main")
    result.assert_outcomes(passed=3, skipped=1, failed=1)
    assert sorted(repository.outcomes.values()) == ["missing", "new", "new", "new"]
    text = " ".join(result.stdout.str().split())
    assert "The gate compared nothing" in text
    assert "inputs changed from (fp32[4]) to (fp32[8])" in text
    assert "arguments changed from (2) to (3)" in text


def test_uncommitted_edits_fall_back_to_stored_numbers_and_say_so(repository):
    repository.write("kernels.py", KERNELS.format(2))
    repository.run("--dl-save=main").stdout.fnmatch_lines(["*The code is not committed*"])
    repository.write("kernels.py", KERNELS.format(20))
    result = repository.run("--dl-compare=main")
    assert repository.outcomes == {"test_steady": "same", "test_changing": "slower"}
    result.stdout.fnmatch_lines(["*from stored numbers, because it was saved from uncommitted*"])


def test_stored_numbers_from_other_hardware_are_not_compared(repository):
    repository.run("--dl-save=main")
    baseline = repository.path / ".benchmarks/dlbench/baselines/main.json"
    baseline.write_text(baseline.read_text().replace('"device_name": "', '"device_name": "Other '))
    result = repository.run("--dl-compare=main", "--dl-stored", "--dl-strict")
    result.assert_outcomes(failed=3)
    assert set(repository.outcomes.values()) == {"not comparable"}


def test_a_shallow_clone_is_told_how_to_fetch_the_commit(repository, monkeypatch, tmp_path):
    repository.run("--dl-save=main", f"--dl-storage={tmp_path / 'storage'}")
    sha = repository.git("rev-parse", "HEAD").strip()
    repository.write("kernels.py", KERNELS.format(10))
    repository.commit()
    repository.git("clone", "-q", "--depth=1", repository.path.as_uri(), tmp_path / "clone")
    monkeypatch.chdir(tmp_path / "clone")
    result = repository.run("--dl-compare=main", f"--dl-storage={tmp_path / 'storage'}")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert f"`git fetch origin {sha}`" in result.stderr.str()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--dl-compare=main"], "Save one with `pytest --dl-save main`"),
        (["--dl-against=nowhere"], "no commit that this clone has"),
        (["--dl-save=../up"], "cannot name a baseline"),
        (["--dl-against=HEAD", "--dl-compare=main"], "Choose one"),
        (["--dl-against=HEAD", "--dl-check-only"], "needs timing"),
        (["--dl-markdown=out.md", "--dl-check-only"], "needs timing"),
        (["--dl-against=HEAD", "--dl-max-slowdown=5"], "such as 5%"),
    ],
)
def test_a_gate_that_cannot_work_says_why(repository, options, message):
    result = repository.run(*options)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert message in result.stderr.str()


def test_peak_memory_has_its_own_limit(repository):
    source = """
        import pytest, torch
        @pytest.mark.dlbench(phases=["forward"], max_slowdown="100000%", max_memory_growth="20%")
        def test_it(dlbench):
            dlbench(lambda: torch.ones({})[:1], check=False)
    """
    repository.write("test_it.py", source.format(2_000_000))
    repository.run("--dl-save=main")
    repository.write("test_it.py", source.format(10_000_000))
    result = repository.run("--dl-compare=main")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*peak memory grew from * MB to 4?.? MB, and the limit is 20%."])


def test_a_crash_or_a_hang_fails_one_test_and_the_rest_go_on(project):
    source = """
        import ctypes, time
        pytestmark = pytest.mark.dlbench(phases=["forward"])

        def test_crash(dlbench):
            dlbench(lambda: ctypes.string_at(0), check=False)

        def test_hang(dlbench):
            dlbench(lambda: time.sleep(600), check=False)

        def test_wrong(dlbench):
            dlbench(torch.sin, X, reference=torch.cos)

        def test_skipped(dlbench):
            pytest.skip("not today")

        def test_good(dlbench):
            dlbench(torch.sin, X)

        def test_ordinary(): ...
    """
    result = project.run(source, "--dl-processes=2", "--dl-timeout=12")
    result.assert_outcomes(passed=2, failed=3, skipped=1)
    result.stdout.fnmatch_lines(
        [
            "Not timed: its process was killed by SIGSEGV.",
            "*gave no answer in 12 s*",
            "output is wrong*",
        ]
    )
    [good] = project.results.values()
    assert len(good["timing"]["measurements"]) == 2
    assert good["check"]["examples"] > 10


@pytest.mark.parametrize("framework", ["torch", "tensorflow"])
def test_each_thread_count_has_its_own_test_and_process(project, framework):
    source = f"""
        @pytest.mark.dlbench(frameworks=[{framework!r}], phases=["forward"])
        def test_op(dlbench):
            dlbench(lambda x: x * x, X)
    """
    project.run(source, "--dl-threads=1,3").assert_outcomes(passed=2)
    threads = {n[-9:-1]: r["timing"]["conditions"]["threads"] for n, r in project.results.items()}
    assert threads == {"threads1": 1, "threads3": 3}


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_no_worker_or_folder_outlives_its_parent(repository, how, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    marker = repository.path / "started"
    repository.write("kernels.py", KERNELS.format(f"1\ndef started(): open({str(marker)!r}, 'w')"))
    repository.write(
        "test_it.py",
        dedent(SUITE).replace("kernels.work(1)", "kernels.started() or kernels.work(10**6)"),
    )
    command = [sys.executable, "-m", "pytest", "--dl-against=HEAD"]
    with subprocess.Popen(command, cwd=repository.path, stdout=subprocess.DEVNULL) as parent:
        while not marker.exists() and parent.poll() is None:
            time.sleep(0.05)
        children = psutil.Process(parent.pid).children(recursive=True)
        stopped = [child for child in children if child.status() == psutil.STATUS_STOPPED]
        os.kill(parent.pid, how)
    assert len(stopped) == 1
    _, alive = psutil.wait_procs(children, timeout=5)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
    assert list(tmp_path.glob("dlbench-*")) == []


def test_what_the_working_tree_puts_in_the_environment_does_not_reach_the_baseline(repository):
    setting = "int(__import__('os').environ.setdefault('KERNEL_MS', '{}'))"
    repository.write("kernels.py", KERNELS.format(setting.format(1)))
    repository.commit()
    repository.write("kernels.py", KERNELS.format(setting.format(10)))
    repository.project.run(None, "--dl-against=HEAD", "-k", "changing", subprocess=True)
    assert repository.outcomes == {"test_changing": "slower"}


def test_a_setting_in_conftest_is_under_test_and_a_fixtures_sizes_are_not(repository):
    conftest = """
        import kernels, pytest
        kernels.MILLISECONDS = {0}
        @pytest.fixture
        def sleeper():
            return kernels.Sleeper({0})
    """
    code = """
        import time
        def as_set():
            time.sleep(MILLISECONDS / 1000)
        class Sleeper:
            def __init__(self, milliseconds):
                self.milliseconds = milliseconds
            def __call__(self):
                time.sleep(self.milliseconds / 1000)
    """
    tests = """
        import kernels, pytest
        pytestmark = pytest.mark.dlbench(phases="forward", max_slowdown="100%")
        def test_setting(dlbench):
            dlbench(kernels.as_set, check=False)
        def test_sizes(dlbench, sleeper):
            dlbench(sleeper, check=False)
    """
    repository.write("kernels.py", code)
    repository.write("test_it.py", tests)
    repository.write("conftest.py", conftest.format(1))
    repository.commit()
    repository.write("conftest.py", conftest.format(10))
    repository.write("test_it.py", f"{dedent(tests)}# A comment changes no test.")
    result = repository.run("--dl-against=HEAD")
    assert repository.outcomes == {"test_setting": "slower", "test_sizes": "same"}
    result.stdout.fnmatch_lines(["*both sides ran today's test files*"])


def test_a_test_that_fails_in_its_second_process_fails_alone(repository, tmp_path):
    fails = f"os.path.exists({str(tmp_path / 'ran')!r})"
    test = f"""
    def test_once(dlbench):
        import os
        assert not (kernels.MILLISECONDS > 1 and {fails}), "the second time"
        open({str(tmp_path / "ran")!r}, "w").close()
        dlbench(lambda: kernels.work(1), check=False)
    """
    repository.write("test_it.py", SUITE + test)
    repository.commit()
    repository.write("kernels.py", KERNELS.format(2))
    result = repository.run("--dl-against=HEAD", "-k", "once or steady")
    assert repository.outcomes == {"test_once": "not compared", "test_steady": "same"}
    result.stdout.fnmatch_lines(["*AssertionError: the second time*"])


def test_a_selection_does_not_replace_a_fuller_baseline(repository):
    repository.run("--dl-save=main")
    for selection in (["-k", "steady"], ["test_it.py::test_steady"]):
        result = repository.run("--dl-save=main", *selection)
        assert result.ret != 0
        result.stdout.fnmatch_lines(["Baseline main was not replaced*"])
    assert repository.run("--dl-save=main").ret == 0
