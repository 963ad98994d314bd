"""`dlbench qualify`: one machine against another."""

import json

import pytest

from pytest_dlbench import cli

SUITE = """
pytestmark = pytest.mark.dlbench(phases="forward")

@pytest.mark.parametrize("n", range(4))
def test_it(dlbench, n):
    dlbench(torch.sin, X, check=False)

@pytest.mark.dlbench(sustained=True)
def test_long(dlbench):
    dlbench(torch.sin, X, check=False)
"""


@pytest.fixture
def run_file(project):
    """Writes the suite's file with each benchmark's time set, and whatever else is changed."""
    project.run(SUITE, "--dl-sustain=0.05").assert_outcomes(passed=5)
    [original] = project.history

    def write(name, times, change=lambda result: None, cpu="one"):
        document = json.loads(json.dumps(original))
        document["benchmarks"] = document["benchmarks"][: len(times)]
        for entry, seconds in zip(document["benchmarks"], times, strict=True):
            timing = entry["extra_info"]["dlbench"]["timing"]
            timing["median"] = {"value": seconds, "low": seconds * 0.99, "high": seconds * 1.01}
            timing["measurements"][0] |= {"samples": [seconds] * 5, "disturbed": False}
            timing["conditions"]["device_name"] = cpu
            if timing["sustained"]:
                timing["sustained"]["slowdown"] = 0.0
            change(entry["extra_info"]["dlbench"])
        (project.path / name).write_text(json.dumps(document))
        return str(project.path / name)

    return write


def fades(result):
    if long := result["timing"]["sustained"]:
        long["slowdown"] = 0.3


def test_qualification(run_file, capsys):
    trusted = run_file("trusted.json", [1] * 5)
    for times, change, status, text in [
        ([1.1, 0.9, 1.2, 1, 1], lambda r: r["versions"].update(torch="9"), 0, "| 9"),
        ([0.5] * 5, lambda r: None, 0, "0.50 times"),
        ([1.25] * 5, lambda r: None, 1, "cpu takes 25% longer overall"),
        ([0.8, 0.8, 2.5, 0.8, 0.8], lambda r: None, 1, "Worst first, of 5:\n!   +150%  test_it[2-"),
        ([1] * 4, lambda r: None, 1, "failed or missing: 1"),
        ([1] * 5, fades, 1, "slows by 30% under sustained load"),
        ([1] * 5, lambda r: r["identity"].update(size="full"), 1, "not measured in the same way"),
    ]:
        capsys.readouterr()
        assert cli.main(["qualify", trusted, run_file("new.json", times, change, "two")]) == status
        said = capsys.readouterr().out
        assert said.startswith("NOT QUALIFIED" if status else "QUALIFIED")
        assert text in said
        assert "cpu: one | two" in said


def test_a_busy_machine_is_neither_failed_nor_trusted(run_file, capsys):
    def busy(result):
        result["timing"]["measurements"][0]["disturbed"] = True

    quiet, slow = run_file("quiet.json", [1] * 5), run_file("busy.json", [2.5] * 5, busy)
    for files in (quiet, slow), (slow, quiet):
        capsys.readouterr()
        assert cli.main(["qualify", *files]) == 1
        assert capsys.readouterr().out.startswith("INCONCLUSIVE\n  Other processes")
    cli.main(["compare", quiet, slow])
    assert "5 inconclusive" in capsys.readouterr().out
    cli.main(["compare", quiet, run_file("far.json", [10] * 5, busy)])
    assert "5 slower" in capsys.readouterr().out
