"""Results pivoted on their parameters, in the terminal and as Markdown."""

import html
import re
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from pytest_dlbench.report import terminal
from pytest_dlbench.report.page import parameter_charts, result_list
from pytest_dlbench.report.tables import markdown, text
from pytest_dlbench.report.tables.pivots import geometric_mean, pivots
from pytest_dlbench.results import history_reader, records
from pytest_dlbench.results.records import Estimate, Parametrization, Rival, UntimedRival


def near(value):
    return Estimate(value, value * 0.991, value * 1.009)


def timed(seconds, name="test_it", framework="torch", precision="fp32", phase="forward", **params):
    """A group and its result. The parameter "rows" sets its inputs."""
    measurement = records.Measurement([seconds], 1, 1, True, 0, False, "time")
    conditions = records.Conditions("a CPU", 2, "a clock", "pinned")
    timing = records.Timing(near(seconds), 1, [measurement], conditions, *[None] * 5, {})
    inputs = {"input 0": f"fp32[{params.get('rows', 1)}]"}
    result = records.Result(
        records.Identity(framework, "cpu", precision, phase, inputs, {}),
        {framework: "1.0"},
        records.Check.of_values("reference in fp64", 0, 30, 1),
        replace(timing, name="mine", peak_memory=1000),
        parametrization=Parametrization(params, {k: str(v) for k, v in params.items()}),
    )
    return f"t.py::{name}[{'-'.join(map(str, params.values()))}]", result


def raced(seconds, speedups, **more):
    """A rival's speed-up may be the reason why it has none."""
    group, result = timed(seconds, **more)
    rivals = [
        Rival(name, near(seconds * speedup), near(speedup), [], peak_memory=3000, error=2e-7)
        for name, speedup in speedups.items()
        if not isinstance(speedup, str)
    ]
    untimed = [UntimedRival(k, v, "why") for k, v in speedups.items() if isinstance(v, str)]
    timing = replace(result.timing, rivals=rivals, untimed_rivals=untimed)
    return group, replace(result, timing=timing)


def squeezed(results):
    return [" ".join(line.replace("-", " ").split()) for line in terminal.summary(results)]


def test_shapes_go_down_and_rivals_across():
    lines = squeezed(
        [
            raced(1e-3, {"a": 2, "b": 0.5}, rows=1),
            raced(4e-3, {"a": 8, "b": "out of memory"}, rows=2),
        ]
    )
    assert lines[:6] == [
        "test_it: torch cpu fp32 forward",
        "mine a b",
        "rows time time speed up time speed up fastest",
        "1 1.00 ms 2.00 ms 2.00× ±1.0% 500 µs 0.500× ±1.0% b",
        "2 4.00 ms 32.0 ms 8.00× ±1.0% out of memory mine",
        "geomean 4.00× ±0.7% 0.500× ±1.0%†",
    ]
    assert "1 1.0 kB 3.0 kB 2.0e 7 3.0 kB 2.0e 7" in lines
    assert "b (out of memory, rows=2): why." in lines


def test_a_rival_does_the_declared_work_and_a_constant_parameter_is_in_the_title():
    group, result = raced(1e-3, {"a": 4}, rows=8)
    result = replace(result, timing=replace(result.timing, flops_per_second=2e9))
    lines = squeezed([(group, result)])
    assert lines[0] == "test_it: rows=8, torch cpu fp32 forward"
    assert "2.00 GFLOP/s 500 MFLOP/s" in lines


def test_a_dtype_that_no_input_has_is_pointed_out():
    said = " ".join(terminal.summary([timed(1, dtype="torch.bfloat16")]))
    assert "no input is bf16" in said
    assert "no input" not in " ".join(terminal.summary([timed(1, dtype="torch.float32")]))


def test_a_shape_that_failed_does_not_flatter_the_rest(project):
    source = """
        @pytest.mark.dlbench(phases="forward", min_speedup={})
        @pytest.mark.parametrize("n", [4, 8, 16])
        def test_it(dlbench, n):
            slow = lambda x: [x.sin() for _ in range(300)][0]
            dlbench(slow if n == 8 else torch.sin, Input(n), rival={{"slow": slow}})
    """
    result = project.run(source.format(10))
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["geomean*†", "Left out: test_it[[]8-*. The speed-up over slow *"])
    [sheet] = result_list.sheets(history_reader.load([project.path / ".benchmarks"]))
    assert sheet.notes[0].startswith("Left out: test_it[8-")
    assert all("1 failed test left out" in chart.note for _, chart in sheet.plots)
    project.run(source.format(1e6)).assert_outcomes(failed=3)
    assert list(result_list.sheets(history_reader.load([project.path / ".benchmarks"]))) == []


def test_the_mean_of_independent_races_is_tighter_than_each():
    mean = geometric_mean([Estimate(2, 1, 4), Estimate(8, 4, 16)] * 2)
    assert (mean.value, mean.low, mean.high) == pytest.approx((4, 4 / 2**0.5, 4 * 2**0.5))


def test_a_parameter_that_changes_only_the_code_goes_across():
    results = [
        timed(seconds * rows, rows=rows, impl=impl)
        for rows in (1, 2)
        for impl, seconds in (("ours", 1e-3), ("theirs", 3e-3))
    ]
    assert "2 2.00 ms 6.00 ms 3.0× ours" in squeezed(results)
    # A name that stands for another shape stays a row.
    [pivot] = pivots(terminal.timed_tests([timed(1, rows=1, of="a"), timed(1, rows=2, of="b")]))
    assert (pivot.columns, len(pivot.rows)) == ([()], 2)


def test_the_layers_of_a_suite_share_one_table_that_fits_and_names_each_winner():
    cells = [(f, p) for f in ("torch", "tensorflow") for p in ("fp32", "fp16", "bf16")]
    results = [
        timed(1.11e-3 if cell == winner else 2.22e-3, name, *cell, phase)
        for name, winner in (("test_mean_squared_error", cells[3]), ("test_relu", None))
        for cell in [*cells, ("jax", "fp32")]
        for phase in ("forward", "backward")
    ]
    lines = terminal.summary(results)
    assert max(map(len, lines)) <= 100
    rows = [line for line in lines if line.startswith(("mean_squared_error", "relu"))]
    assert [row.rpartition(" ms ")[2].strip() for row in rows] == [
        "tensorflow fp32",
        "torch fp32=",
    ] * 2


def test_no_result_is_lost_however_wide_or_alike():
    many = {f"rival number {n}": n + 2 for n in range(9)}
    lines = terminal.summary([raced(1e-3, many, of=c * 70) for c in "xxy"])
    assert max(map(len, lines)) <= 100
    assert [sum(f" {n + 2}.00 ms" in line for line in lines) for n in range(8)] == [3] * 8


def test_a_warning_marks_its_cell_and_an_unchecked_result_says_so():
    group, result = timed(1e-3)
    drifting = [replace(result.timing.measurements[0], steady=False)]
    result = replace(result, check=None, timing=replace(result.timing, measurements=drifting))
    lines = squeezed([(group, result), timed(2e-3, precision="bf16")])
    assert "1.00 ms! 2.00 ms 2.0× fp32" in lines
    assert {"fp32: UNCHECKED", "! the time was still drifting (fp32)"} <= set(lines)


@pytest.mark.parametrize(
    "name", ["a|b", "</script>", "_a_", "a_b", "**a**", "[a](b)", "`a`", "1. a", "a\\", "&lt;"]
)
def test_a_name_stays_text_in_markdown(name):
    results = [raced(1e-3, {name: 2}, of=name), raced(1e-3, {name: "wrong"}, of="b")]
    document = markdown.document(terminal.timed_tests(results), {}, "Python 3", [])
    page = MarkdownIt().enable("table").render(document)
    cells = [html.unescape(one) for one in re.findall(r"<t[hd][^>]*>([^<]*)</t[hd]>", page)]
    assert cells[:6] == ["of", "mine", name, f"speed-up over {name}", "fastest", name]
    items = [html.unescape(one) for one in re.findall(r"<li>([^<]*)</li>", page)]
    assert f"{name} (wrong, of=b): why." in items


def plots(results):
    every = pivots(terminal.timed_tests(results))
    return [
        chart
        for pivot in every
        for _, chart in parameter_charts.charts(pivot, text.short_names(every), "a CPU")
    ]


def test_each_plot_has_the_tables_numbers():
    charts = plots([raced(1e-3, {"a": 2}, rows=100), raced(4e-3, {"a": "wrong"}, rows=800)])
    points = [
        [(row["at"], row["line"], row["value"]) for row in chart.spec["data"]["values"]]
        for chart in charts
    ]
    assert [own.pop() for own in points] == [(800, "a", None)] * 4
    assert points == [
        [(100, "mine", 1), (100, "a", 2), (800, "mine", 4)],
        [(100, "mine", 1e5), (100, "a", 5e4), (800, "mine", 2e5)],
        [(100, "mine", 1), (100, "a", 2), (800, "mine", 1)],
        [(100, "mine", 1000), (100, "a", 3000), (800, "mine", 1000)],
    ]
    assert "a: wrong at 1 of 2" in charts[0].note


def test_a_line_holds_the_other_parameters_still_or_names_them():
    grid = [timed(1, m=m, n=n) for m in (1, 2) for n in (3, 4)]
    times = [(c.title, c.note.split(" · ")[1]) for c in plots(grid) if "time" in c.title]
    assert times == [
        *(("test_it: time by m", f"n={n}") for n in (3, 4)),
        *(("test_it: time by n", f"m={m}") for m in (1, 2)),
    ]
    together, *_ = plots([timed(1, m=1, n=2), timed(1, m=3, n=4)])
    assert [row["at"] for row in together.spec["data"]["values"]] == ["1, 2", "3, 4"]


def test_a_run_labels_its_rows_as_the_test_does_and_appends_markdown(project):
    source = """
        pytestmark = pytest.mark.dlbench(phases="forward")

        @pytest.mark.parametrize("shape", [(2, 3)])
        @pytest.mark.parametrize("m, n", [(4, 5), pytest.param(6, 7, id="llama")])
        @pytest.mark.parametrize("fn", [lambda x: x.sin()], ids=["mine"])
        def test_it(dlbench, shape, m, n, fn):
            dlbench(fn, Input(*shape))

        def test_wrong(dlbench):
            dlbench(torch.sin, X, reference=torch.cos)
    """
    (project.path / "out.md").write_text("Earlier.\n")
    project.run(source, "--dl-markdown=out.md", "--no-summary").assert_outcomes(passed=2, failed=1)
    assert [result["parametrization"] for result in project.results.values()] == [
        {
            "values": {"fn": "mine", "m": 4, "n": 5, "shape": "2×3"},
            "labels": {"fn": "mine", "m": "4", "n": "5", "shape": "2×3"},
        },
        {
            "values": {"fn": "mine", "m": 6, "n": 7, "shape": "2×3"},
            "labels": {"fn": "mine", "m, n": "llama", "shape": "2×3"},
        },
    ]
    written = (project.path / "out.md").read_text("utf-8")
    assert written.startswith("Earlier.\n")
    for fact in (
        "| llama |",
        "against itself in fp64",
        "Hardware: ",
        "torch 2.",
        "No time: test_wr",
    ):
        assert fact in written
