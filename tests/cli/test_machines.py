"""Ceilings, the doctor, a card among its like, and one machine against another."""

import json
import sys
from dataclasses import replace

import pytest

from pytest_dlbench import cli
from pytest_dlbench.benchmark import roofline
from pytest_dlbench.cli.doctor import findings
from pytest_dlbench.devices import driver
from pytest_dlbench.report import devices
from pytest_dlbench.results.records import Estimate, Result, from_json

SUITE = """
pytestmark = pytest.mark.dlbench(phases="forward")

@pytest.mark.parametrize("n", range(4))
def test_it(dlbench, n):
    dlbench(torch.sin, X, check=False)

@pytest.mark.dlbench(sustained=True)
def test_long(dlbench):
    dlbench(torch.sin, X, check=False)
"""


def test_the_share_is_of_the_nearer_ceiling():
    assert roofline.share(50, 100, 8, 10).bound == "memory"
    assert roofline.share(90, 100, 8, 10).share == 0.9
    assert roofline.share(None, None, None, None) is None


def test_work_that_cannot_have_been_done_is_flagged(project):
    outcome = project.run("""
        pytestmark = pytest.mark.dlbench(phases="forward")

        @pytest.mark.parametrize("flops", [1, 1e15])
        def test_it(dlbench, flops):
            dlbench(torch.sin, X, flops=flops)

        def test_copy(dlbench):
            assert dlbench.transfer("host_to_device", 1000).timing.bytes_per_second
        """)
    outcome.assert_outcomes(passed=3)
    honest, boastful, _ = (result["roofline"] for result in project.results.values())
    assert (honest["impossible"], boastful["impossible"]) == (False, True)
    assert outcome.stdout.str().count("FASTER THAN POSSIBLE") == 1


def test_with_no_driver_asking_for_a_gpu_says_why(project, monkeypatch):
    monkeypatch.setattr(driver, "_uuids", lambda: "no NVIDIA driver is installed")
    outcome = project.run(SUITE, "--dl-device=cuda")
    assert outcome.ret == pytest.ExitCode.USAGE_ERROR
    outcome.stderr.fnmatch_lines(["*sees no cuda0*The cause: no NVIDIA driver is installed*"])
    project.run(None, "--dl-energy").stderr.fnmatch_lines(["*--dl-energy needs a test on a GPU*"])


def test_frameworks_on_a_gpu_each_get_a_process(project):
    pytest.importorskip("onnxruntime")
    project.pytester.makeconftest("""
        from pytest_dlbench import frameworks

        for name in "torch", "onnxruntime":
            frameworks.load(name).devices = lambda: ["cpu", "cuda0"]
            frameworks.load(name).lacks = lambda *_: None
        """)
    source = """
        import os

        @pytest.mark.dlbench(frameworks=["torch", "onnxruntime"], phases="forward")
        def test_it(dlbench, dl_device):
            print(dl_device, os.getpid(), file=open("seen", "a"))
        """
    project.run(source, subprocess=True).assert_outcomes(passed=4)
    seen = set((project.path / "seen").read_text().splitlines())
    assert sorted(line.split()[0] for line in seen) == ["cpu", "cuda0", "cuda0"]


def test_sides_that_do_not_fit_together_run_one_after_the_other(project):
    source = """
        import fcntl
        card = open("card", "w")

        def greedy(x):
            try:
                fcntl.flock(card, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                raise MemoryError from None
            return x.sin()

        @pytest.mark.dlbench(phases="forward")
        def test_it(dlbench):
            dlbench(greedy, X, check=False)
        """
    options = f"--dl-against={sys.executable}", "--dl-max-slowdown=100000%"
    project.run(source, *options).assert_outcomes(passed=1)
    [verdict] = (result["verdict"] for result in project.results.values())
    assert (verdict["outcome"], len(verdict["ratios"]) >= 3) == ("same", True)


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


def test_a_card_that_lags_its_like_is_named(project):
    project.run(SUITE, "-k", "0")
    [plain] = (from_json(Result, result) for result in project.results.values())

    def on(device, seconds, model="Big"):
        conditions = replace(plain.timing.conditions, device_name=model)
        median = Estimate(seconds, seconds * 0.99, seconds * 1.01)
        timing = replace(plain.timing, median=median, conditions=conditions)
        return replace(plain, identity=replace(plain.identity, device=device), timing=timing)

    cards = [on("cuda0", 1), on("cuda1", 1.2), on("cuda2", 1.01), on("cuda3", 5, "Small")]
    [line] = devices.laggards([(group, card) for group in "ab" for card in cards])
    assert line == "cuda1 takes 19% longer than its like (Big), and is slower in 2 of 2 benchmarks."


def test_the_limit_that_noise_supports():
    taken = [{"ratio": 1.03**sign, "seconds": 1.1**sign, "waited": 0.5} for sign in (1, -1) * 4]
    noise, busy = findings.judged(taken)
    assert "about 10% side by side, and 55% from stored numbers" in noise.advice
    assert busy.text == "50% of samples waited for a core"


def test_the_doctor_survives_a_framework_that_crashes(tmp_path, monkeypatch, capsys):
    (tmp_path / "jax.py").write_text("import os; os.abort()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(findings, "find_spec", lambda name: name in ("torch", "jax"))
    monkeypatch.setattr(findings, "_NOISE_PROCESSES", 2)
    assert cli.main(["doctor"]) == 1
    said = " ".join(capsys.readouterr().out.split())
    for text in (
        "! jax its process was killed by SIGABRT",
        "tensorflow not installed",
        "FLOP/s",
        "a limit of",
    ):
        assert text in said
