"""A run's file: whole at every moment, cheap to add to, and honest about what has no time."""

import errno
import json
import os
import random
import signal
import sys
import time
from multiprocessing import get_context

import psutil
import pytest
import pytest_benchmark

from pytest_dlbench import cli
from pytest_dlbench.results import disk, history_reader, reader
from pytest_dlbench.results.run_file import UNTIMED_LISTS, RunFile

LISTS = ("benchmarks", *UNTIMED_LISTS)


def lists_in(file):
    document = json.loads(file.path.read_bytes())
    return {name: {**document, **document["dlbench"]}[name] for name in LISTS}


def refuse(*arguments):
    raise OSError(errno.EPERM, "Operation not permitted")


@pytest.mark.parametrize("link", [os.link, refuse], ids=["usual", "no hard links"])
def test_the_file_has_everything_after_every_addition(tmp_path, monkeypatch, link):
    monkeypatch.setattr(os, "link", link)
    file, expected = RunFile(tmp_path, {}, {}), {name: [] for name in LISTS}
    for index in range(300):
        name, item = random.choice(LISTS), {"n": index, "text": '"], é' * random.randrange(40)}
        file.add(name, item)
        expected[name].append(item)
        assert lists_in(file) == expected
    file.close(finished=True)
    assert lists_in(file) == expected
    assert list(tmp_path.iterdir()) == [file.path]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's counters")
@pytest.mark.parametrize(
    "names",
    [["benchmarks"], ["failures"], LISTS, ["verdicts"] * 1500 + ["benchmarks"] * 1500],
    ids=["passing", "failing", "mixed", "one after the other"],
)
def test_what_is_written_is_in_proportion_to_the_file(tmp_path, names):
    file, before = RunFile(tmp_path, {}, {}), psutil.Process().io_counters().write_chars
    for index in range(3000):
        file.add(names[index % len(names)], {"fullname": "x" * 500})
    written = psutil.Process().io_counters().write_chars - before
    assert written < 10 * len(json.dumps(lists_in(file)))


def add_for_ever(folder, done):
    file = RunFile(folder, {}, {})
    while True:
        entry = {"fullname": str(done.value), "stats": {"median": 1.0}, "more": "x" * 20_000}
        file.add("benchmarks", entry)
        done.value += 1


@pytest.mark.parametrize("at_least", range(1, 40, 4))
def test_a_kill_at_any_moment_loses_nothing(tmp_path, at_least):
    done = get_context("fork").Value("i", 0, lock=False)
    writer = get_context("fork").Process(target=add_for_ever, args=[tmp_path, done])
    writer.start()
    while done.value < at_least and writer.is_alive():
        time.sleep(0.0001)
    os.kill(writer.pid, signal.SIGKILL)
    writer.join()
    [run] = reader.recent(tmp_path, pytest.fail)
    assert list(run.benchmarks)[: done.value] == [str(index) for index in range(done.value)]
    assert not run.finished


def test_a_write_that_is_cut_short_is_made_up_for(tmp_path):
    resource = pytest.importorskip("resource")
    file, usual = RunFile(tmp_path, {}, {}), resource.getrlimit(resource.RLIMIT_FSIZE)
    items = [{"fullname": letter * 400} for letter in "abcde"]
    for item in items[:3]:
        file.add("benchmarks", item)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, usual[1]))
    try:
        with pytest.raises(OSError, match="too large") as raised:
            file.add("benchmarks", items[3])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert "ulimit -f" in disk.cause(raised.value)
    assert lists_in(file)["benchmarks"] == items[:3]
    file.add("benchmarks", items[4])
    assert lists_in(file)["benchmarks"] == items
    file.close(finished=True)
    assert lists_in(file)["benchmarks"] == items


def test_a_verdict_without_a_time_is_in_both_files(project):
    project.pytester.makeconftest(
        """
        import pytest

        @pytest.hookimpl(tryfirst=True)
        def pytest_runtest_logreport(report):
            if report.when == "teardown":
                report.dlbench = {"result": None, "failure": None, "verdict": {"outcome": "new"}}
        """
    )
    source = """
        @pytest.mark.skip
        @pytest.mark.dlbench(phases="forward")
        def test_a(dlbench): ...
    """
    outcome = project.run(source)
    assert (outcome.ret, "with no time kept" in outcome.stdout.str()) == (0, False)
    name = "test_it.py::test_a[torch-cpu-fp32-forward]"
    for document in (*project.history, project.read(project.path / "out.json")):
        assert document["dlbench"]["verdicts"] == [
            {"fullname": name, "verdict": {"outcome": "new"}}
        ]
    assert len(project.history) == 1


TWO = """
    import os
    pytestmark = pytest.mark.dlbench(phases="forward")

    @pytest.fixture
    def data():
        {setup}

    def test_a(dlbench):
        dlbench(torch.sin, X, check=False)

    def test_b(data, dlbench):
        {body}
"""
TIMED = "dlbench(torch.sin, X, check=False)"


@pytest.mark.parametrize(
    ("setup", "body", "reason"),
    [
        ("pass", "dlbench(torch.sin, X, reference=torch.cos)", "it failed its check"),
        ("pass", "1 / 0", "ZeroDivisionError"),
        ("open('absent')", TIMED, "FileNotFoundError"),
        ("yield; 1 / 0", TIMED, "ZeroDivisionError"),
        ("pass", "return", "it returned before it was timed"),
        ("pass", "raise KeyboardInterrupt", "killed or stopped"),
        ("pass", "pytest.skip('not today')", None),
    ],
)
def test_compare_fails_on_a_test_that_lost_its_time(project, capsys, setup, body, reason):
    project.run(TWO.format(setup="pass", body=TIMED))
    (project.path / "out.json").rename("old.json")
    project.run(TWO.format(setup=setup, body=body))
    stored = max(project.path.glob(".benchmarks/dlbench/*.json"))
    for new, style in ((stored, []), ("out.json", []), ("out.json", ["--markdown"])):
        capsys.readouterr()
        status = cli.main(["compare", "old.json", str(new), "--max-slowdown=10000%", *style])
        text = " ".join(capsys.readouterr().out.split())
        assert (status, "The comparison fails" in text) == ((1, True) if reason else (0, False))
        assert (reason or "missing") in text


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        (["--dl-storage=test_it.py/runs"], "a file stands where it needs a folder"),
        (["--dl-trace=test_it.py"], "a file stands where it needs a folder"),
        pytest.param(
            ["--benchmark-json=absent/out.json"],
            "its folder does not exist",
            marks=pytest.mark.skipif(
                pytest_benchmark.__version__.startswith("5.2."), reason="it refuses that itself"
            ),
        ),
        (["--dl-markdown=absent/out.md", "--dl-compare=old"], "its folder does not exist"),
        (["--dl-markdown=.", "--dl-compare=old"], "it is a folder"),
    ],
)
def test_an_output_is_tried_before_any_test_runs(project, option, cause):
    outcome = project.run(TWO.format(setup="pass", body=TIMED), *option)
    assert outcome.ret == pytest.ExitCode.USAGE_ERROR
    outcome.assert_outcomes()
    assert f"{cause}. Mend that, or give {option[0].partition('=')[0]}" in outcome.stderr.str()


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/full")
def test_a_full_disk_is_called_that(project, capsys):
    outcome = project.run(TWO.format(setup="pass", body=TIMED), "--benchmark-json=/dev/full")
    outcome.stdout.fnmatch_lines(["*--benchmark-json*: the disk is full."])
    assert outcome.ret == pytest.ExitCode.USAGE_ERROR
    assert len(project.history[0]["benchmarks"]) == 2
    pytest.importorskip("vl_convert")
    assert cli.main(["report", "--csv", "/dev/full"]) == 4
    assert "the disk is full" in capsys.readouterr().err


def test_a_machine_does_not_qualify_on_what_neither_run_timed(project, capsys):
    def qualify(trusted, new):
        for name, body in (("trusted.json", trusted), ("new.json", new)):
            project.run(TWO.format(setup="pass", body=body), f"--benchmark-json={name}")
        capsys.readouterr()
        status = cli.main(["qualify", "trusted.json", "new.json", "--max-slowdown=10000%"])
        return status, capsys.readouterr().out

    status, text = qualify("1 / 0", "1 / 0")
    assert (status, "ZeroDivisionError" in text) == (1, True)
    status, text = qualify("raise KeyboardInterrupt", TIMED)
    assert (status, "stopped before its last test" in text) == (1, True)


@pytest.fixture
def edited(project):
    """Writes a real run to the history again, changed at a path below its result."""
    project.run(TWO.format(setup="pass", body=TIMED))
    text = (project.path / "out.json").read_text()

    def edit(path, value):
        document = json.loads(text)
        place = document["benchmarks"][0]["extra_info"]["dlbench"]
        for key in path[:-1]:
            place = place[key]
        place[path[-1]] = value
        file = project.path / ".benchmarks/dlbench/edited.json"
        file.write_text(json.dumps(document | {"datetime": "2100-01-01", "later": 1}))
        return file

    return edit


def test_an_unknown_field_is_ignored_at_any_depth(project, edited):
    whole = reader.read(project.path / "out.json").benchmarks
    for path in ([], ["identity"], ["timing", "conditions"], ["timing", "measurements", 0]):
        file = edited([*path, "later"], {"a": [1]})
        assert reader.read(file).benchmarks == whole
        history = history_reader.load([file, project.path / "out.json"])
        assert ([len(one.points) for one in history.series], history.damaged) == ([2, 2], [])


def test_a_damaged_file_is_named_and_passed_over(project, edited, capsys):
    for path, value in (
        (["identity"], None),
        (["timing", "median", "value"], "fast"),
        (["timing", "conditions", "device_name"], 7),
        (["timing", "measurements", 0, "samples", 1], None),
        (["timing", "measurements"], {}),
    ):
        file = edited(path, value)
        assert cli.main(["compare", "out.json", "out.json"]) == 0
        assert "left out: .benchmarks/dlbench/edited.json is damaged" in capsys.readouterr().err
        assert cli.main(["compare", "out.json", str(file)]) == 4
        [damage] = history_reader.load([file]).damaged
        assert "edited.json is damaged" in damage
