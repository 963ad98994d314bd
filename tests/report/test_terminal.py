from dataclasses import replace

import pytest

from pytest_dlbench.report import terminal, units
from pytest_dlbench.results import records


@pytest.mark.parametrize(
    ("value", "margin", "text"),
    [
        (1.23456e-3, 0.005, "1.235 ms"),
        (1.23456e-3, 0.02, "1.23 ms"),
        (1.23456e-3, 0.2, "1.2 ms"),
        (876.5e-6, 0.2, "900 µs"),
        (999.7e-6, 0.005, "1.00 ms"),
        (12.0, 3.0, "10 s"),
    ],
)
def test_only_supported_digits_are_shown(value, margin, text):
    assert units.seconds(value, units.digits(value, margin)) == text


def result(framework, precision, phase):
    measurement = records.Measurement([123e-6], 1, 1, True, 0, False, "time")
    conditions = records.Conditions("a card", 1, "a clock", "pinned")
    median = records.Estimate(123.456e-6, 123e-6, 124e-6)
    rates = [123.4e12] * 3
    timing = records.Timing(median, 0.123, [measurement], conditions, *rates, 123 * 10**9, None, {})
    identity = records.Identity(framework, "cuda0", precision, phase, {}, {})
    return records.Result(identity, {}, None, timing)


def test_the_full_rows_fit_and_put_frameworks_side_by_side():
    name = "[bold]" + "x" * 120
    rows = [
        (f"test_a.py::{name}", result(framework, precision, phase))
        for framework in ("torch", "tensorflow")
        for precision in ("fp32", "bf16")
        for phase in ("forward", "backward")
    ]
    lines = terminal.summary(rows, verbose=True)
    assert max(map(len, lines)) <= 100
    assert "…" not in "".join(lines)
    assert name in "".join(lines)
    assert [line.split()[:4] for line in lines if "cuda0" in line][:4] == [
        ["forward", "cuda0", precision, framework]
        for precision in ("fp32", "bf16")
        for framework in ("torch", "tensorflow")
    ]


def test_the_frameworks_own_rounding_is_shown_under_the_row():
    text = "the framework's own rounding in bf16: in layer 1 (Gelu), its output is off by 3%"
    check = replace(records.Check.of_values("itself", 0, 1, 0.1), rounding=[text])
    row = replace(result("torch", "bf16", "forward"), check=check)
    for verbose in (False, True):
        assert text in "\n".join(terminal.summary([("test_a.py::test_a", row)], verbose=verbose))


def test_long_work_shows_progress(project, monkeypatch):
    from pytest_dlbench.plugin import progress

    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LOG_LINES", 0.0)
    shown = project.run("def test_op(dlbench):\n    dlbench(torch.sin, X)", "-k", "forward")
    shown.stdout.fnmatch_lines(
        ["test_op*: checking example 2 of *", "test_op*: timing, 1 samples*"]
    )


def test_a_table_that_is_too_wide_loses_a_column_and_no_digits():
    plain = result("tensorflow", "autocast", "backward")
    wide = replace(plain, identity=replace(plain.identity, mode="function"))
    lines = terminal.summary([("test_a.py::test_it", wide)], verbose=True)
    assert max(map(len, lines)) <= 100
    assert "…" not in "".join(lines)
    assert lines[2].endswith("120 GB")
