"""Both formats of sweep file, and the line that a tool prints."""

from dataclasses import replace

import pytest

from pytest_dlbench import DlbenchError
from pytest_dlbench.legacy import csv_file, protocol, sweep_file
from pytest_dlbench.legacy.rows import SweepJob
from pytest_dlbench.report.escaping import for_spreadsheet
from pytest_dlbench.results.records import Progression

HEADER = list(csv_file.COLUMNS)
TABLE = [
    HEADER,
    ["tensorflow", "cnn", "alexnet", "0;1", "2", "0", "1024", "40", "50000", "0.01", "0", "1"],
    ["torch", "fc", "fcn5", "-1", "1", "4", "64", "2", "-1", "0.05", "1", "1"],
    ["mxnet", "rnn", "lstm", "0", "1", "0", "32", "1", "100", "0.1", "0", "0"],
]
JOBS = [
    SweepJob("cnn", "alexnet", (0, 1), 0, 1024, 40, 50_000, 0.01),
    SweepJob("fc", "fcn5", (-1,), 4, 64, 2, -1, 0.05),
]
CONFIG = """\
flag:\t\tnightly\t#a comment
tools:\t\tcaffe, torch,pytorch
experiments: #<network type>; <network name>
{
\t\tcnn;\t\tresnet;\t\t0,1;\t\t2;\t\t128;\t\t2;\t\t50000;\t\t0.01
#\t\tcnn;\t\tresnet;\t\t0;\t\t1;\t\t64;\t\t2;\t\t50000;\t\t0.01
\t\trnn;\t\tlstm;\t\t-1;\t%d;\t\t32;   \t2;\t\t-1;\t\t0.1
}
host_file:\tNone\t\t#Path
gpu_name:\tK80
"""


def lines(table, separator=","):
    quoted = ([f'"{c}"' if separator in c else c for c in row] for row in table)
    return "".join(separator.join(row) + "\n" for row in quoted)


def each(change):
    return [[change(cell) for cell in row] for row in TABLE]


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "file").write_bytes(text.encode() if isinstance(text, str) else text)
        return sweep_file.read(tmp_path / "file")

    return read


@pytest.mark.parametrize(
    "text",
    [
        lines(TABLE),
        "\ufeff" + lines(TABLE).replace("\n", "\r\n"),
        lines(TABLE).replace("\n", "\r"),
        lines(each(lambda cell: cell.replace(".", ",")), ";"),
        lines(each(lambda cell: cell.replace(".", ",")), ","),
        lines(TABLE, "\t"),
        lines(each(lambda cell: f'"{cell}"')),
        lines(each(str.upper)),
        lines(each(lambda cell: f" {cell} ".replace("_", " ").title())),
        lines([row[::-1] for row in TABLE]),
        lines([["", *row, "note", ""] for row in TABLE]),
        lines([["My sweep, 2027", ""], [], HEADER, [""] * 12, *TABLE[1:], [], [" "]]),
        "sep=;\n" + lines(TABLE, ";"),
        lines(each(lambda cell: {"0.01": "1E-2", "64": "64.0"}.get(cell, cell))),
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved(read, text):
    sweep = read(text)
    assert [row.job for row in sweep.rows] == JOBS
    assert [(r.framework, r.synthetic) for r in sweep.rows] == [
        ("tensorflow", False),
        ("torch", True),
    ]
    assert sweep.disabled == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1024", "many", r"line 2, column 7 \(batch_size\): expected a whole number"),
        ("1024", "0", "line 2, column 7"),
        ("1024", "1.5", "line 2, column 7"),
        ("50000", "50.000", "line 2, column 9 .* could be thousands or decimals"),
        ("0.05", "nan", r"line 3, column 10 \(learning_rate\)"),
        ("0.05", "0,05", "line 3: it has more cells than headings"),
        ("0;1,2", "0;1,3", "line 2, column 5 .* the device ids name 2"),
        ("0;1", "0;0", "names a GPU twice"),
        ("alexnet", "alexnt", "line 2, column 3 .* Did you mean 'alexnet'"),
        ("alexnet", "=1+1", "line 2, column 3"),
        ("tensorflow", "../x", "line 2, column 1"),
        ("0.01,0,1", "0.01,0,", "line 2, column 12"),
        ("cpu_count", "cpus", "line 1: the heading cpu_count is missing"),
        ("fcn5", '"fcn5', "line 3: it is not valid CSV"),
        (",1\n", ",0\n", "every row has enabled 0"),
    ],
)
def test_a_bad_cell_is_named(read, old, new, message):
    with pytest.raises(DlbenchError, match=message):
        read(lines(TABLE).replace(old, new))


def test_every_problem_is_listed_at_once(read):
    with pytest.raises(DlbenchError, match=r"line 2, column 7.*\n.*line 3, column 10"):
        read(lines(TABLE).replace("1024", "").replace("0.05", ""))


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "No line has"), (lines(TABLE).encode("utf-16"), "UTF-8"), (b" " * 1_000_001, "1 MB")],
    ids=["empty", "utf-16", "large"],
)
def test_what_is_no_sweep_is_refused(read, content, message):
    with pytest.raises(DlbenchError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("count", "extra", "threads"),
    [(20, "", 20), (1, "", 1), (1, "cpu_count: 4", 4), (8, "cpu_count: 4", 8)],
)
def test_a_config(read, count, extra, threads):
    sweep = read(CONFIG % count + extra)
    jobs = [
        SweepJob("cnn", "resnet", (0, 1), 4 if extra else 0, 128, 2, 50_000, 0.01),
        SweepJob("rnn", "lstm", (-1,), threads, 32, 2, -1, 0.1),
    ]
    assert [row.job for row in sweep.rows] == jobs * 3
    assert [row.framework for row in sweep.rows[::2]] == [None, None, "torch"]
    assert sweep.labels == {"flag": "nightly", "gpu_name": "K80"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("128;", "", "line 5: it has 7 fields"),
        ("128", "x", r"line 5, column 5 \(batch size\)"),
        ("lstm", "gru", r"line 7, column 2 \(network\)"),
        ("}", "", "line 4: this { is never closed"),
        ("tools:", "tool:", "line 2: Unknown key 'tool'. Did you mean 'tools'"),
        ("None", "hosts", "line 9, column host_file: there is no file"),
    ],
)
def test_a_bad_config_line_is_named(read, old, new, message):
    with pytest.raises(DlbenchError, match=message):
        read((CONFIG % 1).replace(old, new))


def test_the_flags_that_a_tool_gets():
    assert " ".join(protocol.flags(JOBS[0], "x.log", 8)) == (
        "-log x.log -batchSize 1024 -network alexnet -devId 0,1 -numEpochs 40 -epochSize 50000 "
        "-lr 0.01 -netType cnn -gpuCount 2"
    )
    assert protocol.flags(replace(JOBS[1], threads=0), "x.log", 8)[-2:] == ["-cpuCount", "8"]


@pytest.mark.parametrize(
    "text",
    [
        "-t 41.2 -a 0.034 -I 1:-:2.33,2:0.5:_",
        ' -t 41.2  -a 3.4e-2 -I "1:_:2.33,2:0.5:-," ',
        "-I '1:-:2.33, 2:0.5:-' -a 0.034 -t 41.2",
    ],
)
def test_a_tools_line(text):
    epochs = [Progression(1, None, 2.33), Progression(2, 0.5, None)]
    assert protocol.find(["python x.py -t 1 -a 1", text, "bye"]) == protocol.ResultLine(
        41.2, 0.034, epochs
    )


@pytest.mark.parametrize(
    "text",
    [
        "",
        "done in 3 s",
        "-t 1 -a - -I 0:-:1",
        "-t 1 -a 0 -I 0:-:1",
        "-t 1 -a -0.1 -I 0:-:1",
        "-t 1 -a nan -I 0:-:1",
        "-t 1 -a 34 -I 0:-:1",
        "-t 1 -a 0.1 -I 0:1",
        "-t 1 -a 0.1 -I 0:-:nan",
    ],
)
def test_rubbish_is_no_time(text):
    with pytest.raises(ValueError, match="line"):
        protocol.find([text])


def test_formulas_stay_text_and_numbers_stay_numbers():
    given = ["=1+1", "\t@x", "+1", "-1+1", "a;=b", "-1", -0.5, "0;1", None]
    assert list(map(for_spreadsheet, given)) == [
        "'=1+1",
        "'@x",
        "'+1",
        "'-1+1",
        "a;'=b",
        *given[5:],
    ]
