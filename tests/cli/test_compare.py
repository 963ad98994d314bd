import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from pytest_dlbench import cli
from pytest_dlbench.results import reader
from pytest_dlbench.results.run_file import RunFile


def plain(medians, cpu=None):
    """As pytest-benchmark 2 wrote them: no params, extra_info, ops or data."""
    return {
        "benchmarks": [{"fullname": n, "stats": {"median": m}} for n, m in medians.items()],
        "machine_info": {"cpu": {"brand_raw": cpu}} if cpu else {"processor": "x86_64"},
        "datetime": "2015-01-01T00:00:00",
    }


@pytest.fixture
def compare(tmp_path, capsys, monkeypatch):
    def run(old, new, *options):
        for name, content in (("old.json", old), ("new.json", new)):
            text = content if isinstance(content, str) else json.dumps(content)
            (tmp_path / name).write_text(text, encoding="utf-8")
        status = cli.main(["compare", "old.json", "new.json", *options])
        return status, "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    return run


def test_the_exit_status_follows_the_verdicts(compare):
    old = plain({"a": 1.0, "b": 1.0})
    assert compare(old, plain({"a": 1.0, "b": 1.02}))[0] == 0
    status, text = compare(old, plain({"a": 1.0, "b": 2.0}))
    assert (status, "1 slower, 1 same" in text) == (1, True)
    assert compare(old, plain({"a": 1.0}))[0] == 0
    assert compare(old, plain({"a": 1.0}), "--strict")[0] == 1
    status, text = compare(old, plain({"c": 1.0}))
    assert (status, "compared nothing" in text) == (1, True)


def test_other_hardware_is_not_comparable(compare):
    status, text = compare(plain({"a": 1.0}, "EPYC"), plain({"a": 1.0}, "Xeon"))
    assert (status, "CPU changed from EPYC to Xeon" in text) == (1, True)


def test_names_stay_text_in_markdown(compare):
    run = plain({"a|b\n<img src=x>[c](http://d)`@e*": 1.0})
    row = compare(run, run, "--markdown")[1].splitlines()[-1]
    assert row.count("|") == 8
    assert not set("<[`@*") & set(row)
    assert "http://" not in row


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"benchmarks": [', "is damaged"),
        ("", "is damaged"),
        ("[]", "is damaged"),
        ({"benchmarks": [{"fullname": "a"}]}, "missing required field `stats`"),
        (plain({"a": None}), "is damaged"),
        (plain({"a": 0}), "a has no possible time: 0 s"),
        ({**plain({"a": 1.0}), "dlbench": {"format": 99}}, "Upgrade pytest-dlbench"),
    ],
)
def test_a_file_that_cannot_be_used_is_named(compare, content, cause):
    status, text = compare(plain({"a": 1.0}), content)
    assert status == 4
    assert "new.json" in text
    assert cause in text


def write_run(folder, name):
    file = RunFile(folder, {}, {})
    for index in range(30):
        file.add("benchmarks", {"fullname": f"{name}{index}", "stats": {"median": 1.0}})


def test_two_writers_keep_two_whole_files(tmp_path):
    with ProcessPoolExecutor(2, get_context("fork")) as pool:
        list(pool.map(write_run, [tmp_path] * 2, "ab"))
    assert [len(run.benchmarks) for run in reader.recent(tmp_path)] == [30, 30]
