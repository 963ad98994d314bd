"""The contract with pytest-benchmark: its options and files behave as its users expect."""

import statistics
import sys

import pytest

SOURCE = """
    @pytest.mark.dlbench(phases=["forward"])
    def test_ours(dlbench, benchmark):
        benchmark.extra_info["loss"] = float("inf")
        dlbench(torch.sin, X)

    def test_ordinary(): ...
"""


def test_samples_flow_into_its_json(project):
    project.run(SOURCE, "-W", "error::pytest_benchmark.logger.PytestBenchmarkWarning")
    [entry] = project.entries.values()
    timing = entry["extra_info"]["dlbench"]["timing"]
    [measurement] = timing["measurements"]
    assert entry["stats"]["data"] == pytest.approx(measurement["samples"])
    assert entry["stats"]["median"] == pytest.approx(timing["median"]["value"])
    assert entry["stats"]["median"] == pytest.approx(statistics.median(entry["stats"]["data"]))
    assert entry["stats"]["iterations"] == measurement["calls_per_sample"]
    assert entry["params"]["dl_precision"] == "fp32"
    assert entry["extra_info"]["loss"] is None
    assert project.read(project.path / "out.json")["dlbench"]["format"] == 1
    assert project.history[0]["benchmarks"] == [entry]


def test_its_compare_command_reads_our_history(project):
    project.run(SOURCE)
    [file] = project.path.glob(".benchmarks/dlbench/*.json")
    shown = project.pytester.run(sys.executable, "-m", "pytest_benchmark", "compare", file)
    shown.stdout.fnmatch_lines(["test_ours[[]torch-cpu-fp32-forward]*"])


def test_there_is_one_summary_and_its_own_benchmarks_keep_their_table(project):
    theirs = "\n    def test_theirs(benchmark):\n        benchmark(len, '')\n"
    output = project.run(SOURCE + theirs, "--benchmark-max-time=0.01").stdout.str()
    assert "benchmark: 1 tests" in output
    assert output.count("test_ours") == 1
    assert len(project.entries) == 2


@pytest.mark.parametrize(("option", "timed"), [("--benchmark-only", 1), ("--benchmark-skip", 0)])
def test_only_and_skip(project, option, timed):
    project.run(SOURCE, option).assert_outcomes(passed=1, skipped=1)
    assert len(project.history) == timed


def test_its_min_rounds_are_taken(project):
    project.run(SOURCE, "--benchmark-min-rounds=40")
    [entry] = project.entries.values()
    assert entry["stats"]["rounds"] >= 40


@pytest.mark.parametrize(
    ("option", "reason"),
    [("--benchmark-disable",) * 2, ("--dl-check-only",) * 2, ("-n2", "xdist runs tests*")],
)
def test_without_timing_the_check_still_runs(project, option, reason):
    wrong = "\n    def test_wrong(dlbench):\n        dlbench(Wrong.apply, X)\n"
    result = project.run(SOURCE + wrong, option, subprocess=option == "-n2")
    result.assert_outcomes(passed=2, failed=2)
    result.stdout.fnmatch_lines(
        [f"1 checked, 2 failed, with no time kept. Nothing was timed: {reason}."]
    )
    assert project.history == []
