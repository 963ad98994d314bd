"""Every test that either side times gets one outcome. Kernels sleep, and differ tenfold."""

import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest

from tests.workers.test_gate import Repository

KERNELS = """
    import time, torch
    TODAY = {today}

    def steady(x, n=1):
        time.sleep(0.001 * n)
        return x + 1

    def slowed(x, n=1):
        return steady(x, 10 * n if TODAY else n)

    def widened(x):
        return (slowed(x), x.sum().double()) if TODAY else slowed(x)

    def mended(x):
        return steady(x) + (0 if TODAY else 5)

    def lost_its_kernel(x):
        if TODAY:
            raise RuntimeError("scan not implemented for 'BFloat16'")
        return steady(x)

    class Wide(torch.nn.Linear):
        def forward(self, x):
            return steady(super().forward(x).sum(), self.out_features)

    if TODAY:
        added = steady

    class Layer(torch.nn.Linear):
        def forward(self, x):
            return slowed(super().forward(x))
"""
HEADER = """
    import pathlib, time, pytest, torch, kernels
    from pytest_dlbench import Input
    pytestmark = pytest.mark.dlbench(phases="forward", max_slowdown="100%")
    def plus_one(x, n=1): return x + 1
"""


def junit(path):
    """Each test's outcome there, and the verdict among its properties."""
    found = {}
    for case in ElementTree.parse(path).iter("testcase"):
        name = case.get("name").partition("[")[0]
        assert name not in found
        outcome = next((c.tag for c in case if c.tag in ("failure", "skipped")), "passed")
        found[name] = outcome, next((p.get("value") for p in case.iter("property")), None)
    return found


@pytest.fixture
def change(project):
    """Commits one test file, and leaves another in the working tree, with today's kernels."""

    def make(before, after=None):
        repository = Repository(project)
        for today, tests in ((False, before), (True, after or before)):
            repository.write("kernels.py", KERNELS.format(today=today))
            repository.write("test_it.py", HEADER + tests)
            if not today:
                repository.commit()
        return repository

    return make


def test_each_way_of_dropping_out_has_its_outcome_everywhere(change):
    both = """
    tries = []
    def test_other_outputs(dlbench): dlbench(kernels.widened, Input(4))
    def test_baseline_is_wrong(dlbench): dlbench(kernels.mended, Input(4), reference=plus_one)
    @pytest.mark.dlbench(precisions="bf16")
    def test_no_kernel(dlbench): dlbench(kernels.lost_its_kernel, Input(4))
    def test_returns(dlbench):
        if not kernels.TODAY: dlbench(kernels.steady, Input(4))
    def test_raises(dlbench):
        assert not kernels.TODAY
        dlbench(kernels.steady, Input(4))
    @pytest.mark.skipif(kernels.TODAY, reason="on purpose")
    def test_skipped(dlbench): dlbench(kernels.steady, Input(4))
    @pytest.mark.skip
    def test_always_skipped(dlbench): ...
    @pytest.mark.flaky(reruns=1)
    def test_rerun(dlbench):
        dlbench(kernels.slowed, Input(4))
        tries.append(1)
        assert len(tries) > 1
    def test_plain(benchmark): assert benchmark(kernels.slowed, 1) == 2
    def test_pedantic(benchmark): benchmark.pedantic(kernels.slowed, (1,), rounds=9)
    def test_baseline_lacks_a_file(dlbench):
        if not kernels.TODAY: open("gone.bin")
        dlbench(kernels.steady, Input(4))
    """
    deleted = "\n    def test_deleted(dlbench): dlbench(kernels.steady, Input(4))\n"
    repository = change(both + deleted, both)
    result = repository.run("--dl-against=HEAD", "--junitxml=out.xml", "--dl-markdown=out.md")
    expected = {
        "test_other_outputs": ("failure", "slower"),
        "test_baseline_is_wrong": ("skipped", "not comparable"),
        "test_no_kernel": ("failure", "not compared"),
        "test_returns": ("failure", "not compared"),
        "test_raises": ("failure", "not compared"),
        "test_skipped": ("skipped", "missing"),
        "test_rerun": ("failure", "slower"),
        "test_plain": ("failure", "slower"),
        "test_pedantic": ("failure", "slower"),
        "test_baseline_lacks_a_file": ("failure", "not compared"),
        "test_deleted": ("skipped", "missing"),
    }
    assert junit(repository.path / "out.xml") == expected | {
        "test_always_skipped": ("skipped", None)
    }
    assert repository.outcomes == {name: verdict for name, (_, verdict) in expected.items()}
    assert (repository.path / "out.md").read_text().count("\n| test_it") == len(expected)
    result.stdout.fnmatch_lines(["4 slower, 4 not compared, 1 not comparable, 2 missing*"])
    assert repository.project.results["test_plain"]["verdict"]["reason"].startswith("UNCHECKED")


def test_a_changed_test_is_held_against_the_baselines_code_on_todays_inputs(change):
    template = """
    from kernels import slowed, {imported}
    def test_wider(dlbench): dlbench(kernels.Wide(4, {n}), Input(4))
    def test_plain_{name}(benchmark): benchmark(slowed, 1)
    def test_plain_own(benchmark): assert benchmark(own, {n}) == {n} + 1
    def own(x):
        time.sleep({own})
        return x + 1
    def test_more_work(dlbench): dlbench(kernels.steady, Input(4), {n}, reference=plus_one)
    def test_less_work(dlbench): dlbench(kernels.slowed, Input(4), 11 - {n}, reference=plus_one)
    def test_own_kernel(dlbench): dlbench(own, Input({n}))
    def test_own_kernel_{name}(dlbench): dlbench(own, Input(4))
    def test_layer_{name}(dlbench): dlbench(kernels.Layer({n}, 2), Input({n}))
    def test_literal(benchmark): benchmark(lambda: kernels.steady(1, {n}))
    def test_captured(benchmark):
        layer, x = kernels.Wide(4, {n}), torch.ones(4)
        benchmark(lambda: layer(x))
    def test_closure(dlbench):
        n = {n}
        dlbench(lambda x: kernels.steady(x, n), Input(n))
    """
    repository = change(
        template.format(n=1, name="before", own=0.001, imported="steady"),
        template.format(n=10, name="now", own=0.01, imported="added"),
    )
    repository.run("--dl-against=HEAD")
    assert repository.outcomes == {
        "test_wider": "same",
        "test_plain_now": "slower",
        "test_plain_before": "missing",
        "test_plain_own": "slower",
        "test_more_work": "same",
        "test_less_work": "slower",
        "test_own_kernel": "slower",
        "test_own_kernel_now": "slower",
        "test_own_kernel_before": "missing",
        "test_layer_now": "slower",
        "test_layer_before": "missing",
        "test_literal": "new",
        "test_captured": "new",
        "test_closure": "new",
    }


def test_a_process_whose_code_is_wrong_gives_no_number(project, tmp_path):
    source = f"""
        import os, pathlib
        FIRST = pathlib.Path({str(tmp_path / "first")!r})

        def tuned(x):
            if not FIRST.exists():
                FIRST.write_text(str(os.getpid()))
            return x * (2 if FIRST.read_text() == str(os.getpid()) else 7)

        @pytest.mark.dlbench(phases="forward")
        def test_it(dlbench):
            dlbench(tuned, X, reference=lambda x: x * 2)
    """
    result = project.run(source, "--dl-save=main")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["output is wrong*"])
    assert project.results == {}
    assert not (project.path / ".benchmarks/dlbench/baselines/main.json").exists()


PLAIN = """
    import pathlib, time
    def test_{name}(benchmark):
        {first}
        benchmark(time.sleep, 0.001)
"""
LOOSE = "--dl-against=HEAD", "--dl-max-slowdown=100%", "--benchmark-max-time=0.05"


@pytest.fixture
def plain(project):
    repository = Repository(project)
    for name in "ab":
        repository.write(f"test_{name}.py", PLAIN.format(name=name, first="pass"))
    repository.commit()
    return repository


def test_unchanged_code_passes_without_the_cache_provider(plain):
    plain.run(*LOOSE, "-p", "no:cacheprovider", "--strict-config").assert_outcomes(passed=2)


@pytest.mark.parametrize(("own", "expected"), [(None, "3000"), ("7", "7")])
def test_beside_other_jobs_both_sides_spin_briefly(plain, monkeypatch, own, expected):
    monkeypatch.setattr("pytest_dlbench.workers.cores.OtherJobs.have_been_busy", lambda _: True)
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    if own:
        monkeypatch.setenv("GOMP_SPINCOUNT", own)
    first = f"import os; assert os.environ['GOMP_SPINCOUNT'] == {expected!r}"
    plain.write("test_a.py", PLAIN.format(name="a", first=first))
    plain.commit()
    plain.run(*LOOSE, "test_a.py").assert_outcomes(passed=1)


def test_a_baseline_that_is_killed_for_memory_is_timed_with_the_machine_to_itself(plain):
    source = """
        import os, psutil, time
        def test_a(benchmark):
            family = psutil.Process().parent().children()
            if {baseline} and sum("plugin.worker" in str(p.cmdline()) for p in family) > 1:
                os.kill(os.getpid(), 9)
            benchmark(lambda: time.sleep({seconds}))
    """
    plain.write("test_a.py", source.format(baseline=True, seconds=0.001))
    plain.commit()
    plain.write("test_a.py", source.format(baseline=False, seconds=0.01))
    plain.run(*LOOSE, "test_a.py")
    assert plain.outcomes == {"test_a": "slower"}


def test_a_baseline_that_crashes_is_not_comparable(plain):
    plain.write("test_a.py", PLAIN.format(name="a", first="import os; os.abort()"))
    plain.commit()
    plain.write("test_a.py", PLAIN.format(name="a", first="pass"))
    plain.run(*LOOSE).assert_outcomes(passed=1, skipped=1)
    assert plain.outcomes == {"test_a": "not comparable", "test_b": "same"}


def test_what_last_failed_leaves_out_is_not_missing(plain):
    plain.write(".pytest_cache/v/cache/lastfailed", '{"test_b.py::test_b": true}')
    plain.run(*LOOSE, "--lf", "--dl-strict").assert_outcomes(passed=1)
    assert plain.outcomes == {"test_b": "same"}


@pytest.mark.parametrize("method", ["signal", "thread"])
def test_a_timeout_does_not_count_the_other_sides_time(plain, method):
    plain.write("test_a.py", PLAIN.format(name="a", first="time.sleep(3.5)"))
    plain.commit()
    # The baseline alone is slow to set up, and is allowed to be.
    marked = "import pytest\npytestmark = pytest.mark.timeout(3)\n"
    plain.write("test_a.py", PLAIN.format(name="a", first="pass"))
    (plain.path / "test_a.py").write_text(marked + (plain.path / "test_a.py").read_text())
    plain.run(*LOOSE, "test_a.py", f"--timeout-method={method}").assert_outcomes(passed=1)


def test_a_fixture_that_is_asked_for_late_cannot_slip_past(plain):
    source = """
        import time
        def ask(request): return request.getfixturevalue("benchmark")
        def test_direct(request): request.getfixturevalue("benchmark")(time.sleep, 0.001)
        def test_hidden(request): ask(request)(time.sleep, 0.001)
    """
    plain.write("test_a.py", source)
    plain.commit()
    result = plain.run(*LOOSE, "test_a.py")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["test_a.py::test_hidden got no verdict*", "1 not compared, 1 *"])


def test_a_path_in_an_id_and_an_option_that_is_new_today(plain):
    source = """
        import pytest, time
        @pytest.mark.parametrize("file", [__file__], ids=str)
        def test_a(benchmark, file): benchmark(time.sleep, 0.001)
    """
    plain.write("test_a.py", source)
    plain.commit()
    plain.write("conftest.py", "def pytest_addoption(parser): parser.addoption('--level')")
    plain.run(*LOOSE, "--dl-strict", "--level=3", "test_a.py").assert_outcomes(passed=1)
    assert list(plain.project.results) == [f"test_a[{plain.path / 'test_a.py'}]"]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "cancelled"])
def test_an_interrupted_gate_keeps_what_was_measured(plain, tmp_path, how):
    marker = tmp_path / "reached"
    wait = f"pathlib.Path({str(marker)!r}).touch(); time.sleep(600)"
    plain.write("test_b.py", PLAIN.format(name="b", first=wait))
    command = [sys.executable, "-m", "pytest", *LOOSE]
    with subprocess.Popen(command, cwd=plain.path, stdout=subprocess.DEVNULL) as parent:
        while not marker.exists() and parent.poll() is None:
            time.sleep(0.05)
        parent.send_signal(how)
    assert parent.returncode == pytest.ExitCode.INTERRUPTED
    [run] = plain.project.history
    [entry] = run["benchmarks"]
    verdict = entry["extra_info"]["dlbench"]["verdict"]
    assert (entry["name"], verdict["outcome"]) == ("test_a", "inconclusive")
    assert len(verdict["ratios"]) == 1


def test_a_speed_up_that_was_not_tested_is_a_skip(project):
    source = """
        @pytest.mark.dlbench(phases="forward", min_speedup=100)
        def test_it(dlbench):
            dlbench(torch.sin, X, rival=torch.sin)
    """
    result = project.run(source, "--dl-check-only")
    result.assert_outcomes(skipped=1)
    result.stdout.fnmatch_lines(["*min_speedup was not tested*", "1 checked.*"])
