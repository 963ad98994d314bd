"""`dlbench sweep`, `tool` and `conform`, as they are typed."""

import csv
import sys
from pathlib import Path

import psutil
import pytest

from pytest_dlbench import cli
from pytest_dlbench.legacy import csv_file, protocol

SHIM = Path(__file__).parents[2] / "examples/tools/pytorch/pytorchbm.py"
GOOD = """
import pathlib, sys
given = dict(zip(sys.argv[1::2], sys.argv[2::2]))
assert given["-network"] != "no_such_network"
open(given["-log"], "w").write("its own")
each = float(pathlib.Path("each").read_text()) if pathlib.Path("each").exists() else 1e-4
print("starting", f"-t {each * 10} -a {each} -I 1:-:2.3,2:0.75:2.1", sep="\\n")
"""
TOOLS = {
    "good": GOOD,
    "crash": "print('-t 1 -a 1 -I 0:-:1'); raise SystemExit('=1+1')",
    "hang": "import subprocess, time\n"
    "child = subprocess.Popen(['sleep', '600'], start_new_session=True)\n"
    "open('child', 'w').write(str(child.pid)); time.sleep(600)",
    "junk": "import sys; sys.stdout.buffer.write(b'\\xff\\x00;=cmd()')",
    "stop": "import os, signal, time\n"
    "if not os.path.exists('once'):\n"
    "    open('once', 'w'); os.kill(os.getppid(), signal.SIGINT); time.sleep(600)\n" + GOOD,
}


@pytest.fixture
def folder(project):
    for name, source in TOOLS.items():
        (project.path / "tools" / name).mkdir(parents=True)
        (project.path / "tools" / name / f"{name}bm.py").write_text(source)
    return project.path


@pytest.fixture
def dlbench(project, folder):
    return lambda *given: project.pytester.run(sys.executable, "-m", "pytest_dlbench", *given)


def write(folder, *tools, rest="cnn,alexnet,-1,1,1,16,2,64,0.01,0,1"):
    rows = [tool if "," in tool else f"{tool},{rest}" for tool in tools]
    (folder / "runs.csv").write_text("\n".join([",".join(csv_file.COLUMNS), *rows]))


def summary(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_each_row_gets_its_own_outcome_in_order(project, folder, dlbench):
    absent = "torch,cnn,alexnet,7,1,1,16,2,64,0.01,0,1"
    write(
        folder,
        "crash",
        "torch",
        "hang",
        "junk",
        "mxnet",
        absent,
        "good,fc,fcn5,0;1,2,0,8,2,8,1,0,1",
    )
    (folder / "logs").mkdir()
    for kept in "logs/old.log", "out.csv":
        (folder / kept).write_text("mine")
    flags = "-config", "runs.csv", "-log_dir", "logs", "-test_summary_file", "out.csv"
    outcome = dlbench("sweep", *flags, "--time-limit=2", "--dl-max-time=0.02")
    assert outcome.ret == 1
    assert [(folder / kept).read_text() for kept in ("logs/old.log", "out.csv")] == ["mine"] * 2
    rows = summary(folder / "out-2.csv")
    assert [row["status"] for row in rows] == [
        *("failed", "ok", "failed", "failed", "not installed", "cannot run", "unchecked")
    ]
    assert [bool(row["training_speed"]) for row in rows] == [0, 1, 0, 0, 0, 0, 1]
    assert "did not end in 2 s" in rows[2]["reason"]
    assert ";'=cmd()" in rows[3]["reason"]
    child = int((folder / "tools/hang/child").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
    assert (rows[6]["training_speed"], rows[6]["accuracy"]) == ("5e-05", "0.75")
    assert [log.read_text() for log in folder.glob("logs/*/good*.own.log")] == ["its own"]
    ours, theirs = (entry["extra_info"]["dlbench"] for entry in project.history[0]["benchmarks"])
    assert float(rows[1]["training_speed"]) == pytest.approx(
        ours["training"]["seconds_per_batch"], rel=1e-5
    )
    assert (rows[1]["data"], ours["timing"]["conditions"]["threads"]) == ("digits", 1)
    assert (bool(ours["check"]), theirs["check"]) == (True, None)


def test_a_bad_file_runs_nothing_and_a_dry_run_writes_nothing(folder, dlbench):
    write(folder, "good", "good,cnn,alexnet,-1,1,1,x,2,64,0.01,0,1")
    outcome = dlbench("sweep", "runs.csv")
    assert (outcome.ret, "line 3, column 7" in outcome.stderr.str()) == (4, True)
    (folder / "a.config").write_text("tools: good,torch\n{\nfc;fcn5;-1;2;8;1;8;0.1\n}")
    outcome = dlbench("sweep", "a.config", "--dry-run")
    outcome.stdout.fnmatch_lines(
        ["line 3: test_good_fcn5*_t2", "*test_torch*", "*torch is Torch7*"]
    )
    assert outcome.ret == 1
    assert dlbench("sweep", "a.config", "--dry-run", "-k", "good").ret == 0
    assert not (folder / "dlbench-logs").exists()


def test_real_data_is_not_replaced_by_synthetic(folder, dlbench):
    write(folder, "torch")
    assert dlbench("sweep", "runs.csv", "--data", "synthetic").ret == 1
    [row] = summary(folder / "dlbench-logs/summary.csv")
    assert "--data cifar10=PATH" in row["reason"]


def test_an_interrupted_sweep_resumes(folder, dlbench):
    write(folder, "good", "stop", "good")
    outcome = dlbench("sweep", "runs.csv")
    outcome.stdout.fnmatch_lines(["Rows that did not finish: 2. Add --resume*"])
    assert outcome.ret == pytest.ExitCode.INTERRUPTED
    dlbench("sweep", "runs.csv", "--resume").assert_outcomes(passed=2)
    assert dlbench("sweep", "runs.csv", "--resume").ret == 0
    rows = summary(folder / "dlbench-logs/summary.csv")
    assert [row["framework"] for row in rows] == ["good", "stop", "good"]
    assert len({row["sweep"] for row in rows}) == 1
    other = "--tool", "stop=tools/good/goodbm.py"
    dlbench("sweep", "runs.csv", "--resume", *other).assert_outcomes(passed=1)


def test_several_devices_run_data_parallel_with_the_batch_for_each(project, folder, dlbench):
    write(folder, "torch", "good", rest="cnn,alexnet,-1,2,0,16,1,128,0.01,0,1")
    dlbench("sweep", "runs.csv", "--dl-max-time=0.02").assert_outcomes(passed=1, failed=1)
    ours, tool = summary(folder / "dlbench-logs/summary.csv")
    result = project.history[0]["benchmarks"][0]["extra_info"]["dlbench"]
    assert (result["identity"]["scheme"], result["training"]["batches_per_epoch"]) == ("ddp", 4)
    each = result["training"]["seconds_per_batch"]
    assert float(ours["training_speed"]) == pytest.approx(each / 2, rel=1e-5)
    assert tool["status"] == "cannot run"


def test_k_and_the_gate_apply_to_rows(folder, dlbench):
    write(folder, "good", "crash")
    assert dlbench("sweep", "runs.csv", "-k", "good", "--dl-save", "old").ret == 0
    assert dlbench("sweep", "runs.csv", "-k", "good", "--dl-compare", "old").ret == 0
    (folder / "tools/good/each").write_text("3e-4")
    assert dlbench("sweep", "runs.csv", "-k", "good", "--dl-compare", "old").ret == 1
    assert summary(folder / "dlbench-logs/summary.csv")[-1]["status"] == "failed the gate"


def test_our_own_framework_speaks_the_protocol(project, folder):
    flags = (
        "-log x.log -batchSize 16 -network alexnet -devId -1 -numEpochs 2 -epochSize 64 -lr 0.01"
    )
    outcome = project.pytester.run(sys.executable, SHIM, *flags.split(), "-cpuCount", "1")
    [line] = outcome.outlines
    said = protocol.find([line])
    assert said.seconds == pytest.approx(8 * said.seconds_per_batch, rel=1e-4)
    assert [epoch.epoch for epoch in said.epochs] == [0, 1]
    assert "digits: 2 epochs" in (folder / "x.log").read_text()


def test_the_conformance_test_asserts(folder, dlbench):
    script = folder / "tools/good/goodbm.py"
    dlbench("conform", script, "--gpus", "1").assert_outcomes(passed=9, skipped=4)
    for old, new, message in [
        ("each * 10", "600", "-t is longer than the tool ran"),
        (",2:0.75:2.1", "", "one entry for each epoch"),
        ("assert given", "given", "DID NOT RAISE"),
    ]:
        script.write_text(GOOD.replace(old, new))
        outcome = dlbench("conform", script, "-k", "fcn5 or unknown")
        assert (outcome.ret, message in outcome.stdout.str()) == (1, True)


def test_a_tool_that_cannot_be_right_fails_its_row(project, folder, dlbench):
    (folder / "tools/good/each").write_text("600")
    write(folder, "good")
    assert dlbench("sweep", "runs.csv").ret == 1
    [row] = summary(folder / "dlbench-logs/summary.csv")
    assert (row["status"], row["training_speed"], row["accuracy"]) == ("failed", "", "")
    assert "-t is longer than the tool ran" in row["reason"]
    assert project.history[0]["benchmarks"] == []


def test_the_count_of_a_multi_node_row_is_over_all_hosts(folder, dlbench):
    (folder / "hosts").write_text("one\ntwo\nthree\n")
    config = "tools: good\nhost_file: hosts\n{{\nfc;fcn5;0,1;{};8;2;96;0.1\n}}"
    (folder / "a.config").write_text(config.format(6))
    assert dlbench("sweep", "a.config").ret == 0
    [row] = summary(folder / "dlbench-logs/summary.csv")
    assert (row["device_id"], row["device_count"]) == ("0;1", "6")
    assert float(row["training_speed"]) == pytest.approx(1e-4 / 6, rel=1e-5)
    log = next(log for log in folder.glob("dlbench-logs/*/*.log") if ".own" not in log.name)
    assert "-devId 0,1 " in log.read_text()
    assert "-gpuCount 6 -hostFile" in log.read_text()
    (folder / "a.config").write_text(config.format(4))
    outcome = dlbench("sweep", "a.config")
    assert (outcome.ret, "which is 6 on all the hosts" in outcome.stderr.str()) == (4, True)


@pytest.mark.parametrize("flag", ["-log_dir", "-test_summary_file"])
def test_an_output_is_tried_before_any_row(folder, capsys, flag):
    write(folder, "good")
    assert cli.main(["sweep", "runs.csv", flag, "runs.csv/below"]) == 4
    assert (
        f"a file stands where it needs a folder. Mend that, or give {flag}"
        in capsys.readouterr().err
    )
