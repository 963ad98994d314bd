"""`dlbench report`: the page in a real browser, the table and the picture."""

import csv
import json
import shutil
from copy import deepcopy
from xml.etree import ElementTree

import pytest

from pytest_dlbench import cli
from pytest_dlbench.report.page import result_list
from pytest_dlbench.results import history_reader

pytest.importorskip("vl_convert")

HOSTILE = "</script><b>x</b><img src=x>"
REAL = """
from pytest_dlbench import datasets

@pytest.mark.dlbench(precisions=["fp32", "bf16"], phases="forward")
def test_sin(dlbench):
    dlbench(torch.sin, X, flops=128, bytes=1024)

def test_wrong(dlbench):
    dlbench(Wrong.apply, X, reference=torch.sin)

@pytest.mark.dlbench(phases="train")
@pytest.mark.parametrize("batch", [8, 32])
def test_learns(dlbench, batch):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
    dlbench.fit(model, datasets.digits(), batch=batch, epoch_size=64, epochs=2)

@pytest.mark.dlbench(phases="forward", ranks=2)
@pytest.mark.parametrize(("name", "size"), [("broadcast", 64), ("broadcast", 6400), ("pairs", 64)])
def test_ranks(dlbench, name, size):
    dlbench.collective(name, size)
"""


def plain(folder, run, times, cpu="Alpha", python="3.11", **more):
    """A file as pytest-benchmark writes one."""
    document = {
        "machine_info": {"cpu": {"brand_raw": cpu}, "python_version": python},
        "commit_info": {"id": f"c{run:06}", "dirty": False},
        "datetime": f"2026-03-01T{run // 60:02}:{run % 60:02}:00" + "+00:00" * (run % 2),
        "benchmarks": [
            {
                "fullname": name,
                "stats": {"median": t, "q1": t * 0.9, "q3": t * 1.1, "rounds": 99, **more},
            }
            for name, t in times.items()
        ],
    }
    (folder / f"{cpu}{999 - run}.json").write_text(json.dumps(document))


@pytest.fixture
def history(tmp_path):
    (folder := tmp_path / "runs").mkdir()
    for run in range(30):
        wobble = 1e-3 * (1 + 0.004 * (run * 7 % 5))
        times = {"t.py::flat": 1, "t.py::creeps": 1.007**run, "t.py::faster": 1 - 0.3 * (run >= 9)}
        times |= {HOSTILE: 1 + (run >= 20), "=1+1": 1 + 0.1 * (run >= 12)}
        plain(
            folder,
            run,
            {n: t * wobble for n, t in times.items()},
            python="3.12" if run >= 12 else "3.11",
        )
    for run in 30, 31:
        plain(folder, run, {"t.py::flat": 0.005}, cpu="Beta", ops=float("inf"))
    (folder / "cut.json").write_text('{"benchmarks": [{"fullname"')
    return folder


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a report. Any other request, and anything in the console, fails the test."""
    page, noise, file = browser.new_page(), [], tmp_path / "report.html"
    page.on("request", lambda request: request.url == file.as_uri() or noise.append(request.url))
    page.on("console", lambda message: noise.append(message.text))
    page.on("pageerror", noise.append)

    def opened(*paths):
        assert cli.main(["report", *map(str, paths), "--html", str(file)]) == 0
        page.goto(file.as_uri())
        return page

    yield opened
    page.close()
    assert noise == []


def tabs(page):
    return [text.rstrip("0123456789") for text in page.locator("nav button").all_text_contents()]


def test_it_opens_on_what_changed_worst_first(history, opened, capsys):
    page = opened(history)
    rows = [row.split("\t") for row in page.locator("tr:visible").all_inner_texts()[1:]]
    assert [(size, kind, name.split("\n")[0]) for size, kind, name, *_ in rows] == [
        ("+100%", "slower", HOSTILE),
        ("+23%", "creeping", "creeps"),
        ("+10%", "slower", "=1+1"),
        ("-30%", "faster", "faster"),
    ]
    assert rows[2][3] == "at c000012, with Python 3.12"
    assert page.locator("b, img").count() == 0
    assert "cut.json is damaged" in page.inner_text("#damaged")
    assert "cut.json is damaged" in capsys.readouterr().err
    assert tabs(page) == ["What changed", "Trends"]


def test_the_filter_the_link_to_a_trend_and_the_themes(history, opened):
    page = opened(history)
    page.fill("#filter", "SLOWER -script")
    page.locator("td button:visible").click()
    drawn = page.wait_for_selector(".chosen svg").text_content()
    assert all(text in drawn for text in ("+10%", "Python 3.12", "time per call (ms)", "c000000"))
    page.fill("#filter", "flat")
    assert page.locator("figure:visible .note").all_inner_texts() == ["t.py · Alpha", "t.py · Beta"]
    page.fill("#filter", "nothing like it")
    assert page.get_by_text("Nothing here matches").nth(1).is_visible()
    ground = "getComputedStyle(document.body).backgroundColor"
    before = page.evaluate(ground)
    page.click("#theme")
    assert page.evaluate(ground) != before


def test_every_view_of_a_real_run_draws_with_units_on_its_axes(project, opened):
    project.run(REAL).assert_outcomes(passed=7, failed=2)
    page = opened(project.path / ".benchmarks/dlbench")
    assert tabs(page) == [
        *("Results", "What changed", "Side by side", "Samples", "Roofline", "Scaling"),
        *("Bandwidth", "Rank to rank", "Loss", "Failed checks"),
    ]
    assert "test_wrong" in page.inner_text(".warning:visible")
    page.locator("nav button").nth(1).click()
    assert "failed its check" in page.locator("tr:visible").nth(1).inner_text()
    for button in page.locator("nav button").all()[2:]:
        button.click()
        chart = page.locator("figure:visible svg").first
        chart.wait_for()
        titles = chart.locator(".role-axis-title").all_text_contents()
        assert titles
        assert all(title.endswith(")") for title in titles)
        assert chart.locator(".role-mark path").count()


def test_one_run_opens_on_its_table_and_exports_its_plots_and_parameters(project, opened, capsys):
    source = f"""
        @pytest.mark.dlbench(phases="forward")
        @pytest.mark.parametrize("mode", ["=1+1"])
        @pytest.mark.parametrize("rows", [2, 64])
        def test_it(dlbench, rows, mode):
            rivals = {{"a|b": torch.sin, {HOSTILE!r}: lambda x: x.sin(), "cos": torch.cos}}
            dlbench(torch.sin, Input(rows, 4), rival=rivals)
    """
    project.run(source).assert_outcomes(passed=2)
    page = opened(runs := project.path / ".benchmarks/dlbench")
    headings = page.locator(".pivot:visible").first.locator(".group").all_inner_texts()
    assert headings == ["sin", "a|b", HOSTILE, "cos"]
    assert page.locator(".untimed").all_inner_texts() == ["differs"] * 2
    assert page.locator("b, img").count() == 0
    figures = ("time", "throughput", "speed-up", "memory")
    assert page.locator("figure:visible h2").all_inner_texts() == [
        f"test_it: {figure} by rows" for figure in figures
    ]
    assert HOSTILE in page.wait_for_selector("figure:visible svg").text_content()

    picture, table = project.path / "plot.svg", project.path / "table.csv"
    command = ["report", str(runs), "--image", str(picture)]
    assert cli.main([*command, "--plot", "Speed-up,memory", "--csv", str(table)]) == 0
    texts = set(ElementTree.parse(picture).getroot().itertext())
    assert {HOSTILE, "a|b", "speed-up of sin over each (×)", "peak memory (bytes)"} <= texts
    assert "time per call (µs)" not in texts
    rows = list(csv.DictReader(table.read_text("utf-8-sig").splitlines()))
    assert [(row["rows"], row["param mode"], row["cos outcome"]) for row in rows] == [
        ("2", "'=1+1", "differs"),
        ("64", "'=1+1", "differs"),
    ]
    saved = [result["timing"]["rivals"][0] for result in project.results.values()]
    assert [float(row["a|b speedup"]) for row in rows] == [one["speedup"]["value"] for one in saved]
    assert cli.main([*command, "--benchmark", "backward"]) == 4
    assert "0 match" in capsys.readouterr().err

    # A later run of other sizes takes the place of the first, and shares no line with it.
    project.run(source.replace("[2, 64]", "[3, 5]"))
    [sheet] = result_list.sheets(history_reader.load([runs]))
    assert [row.labels[0] for row in sheet.grids[0].rows] == ["3", "5", "geomean"]


def test_it_opens_on_the_last_gate_with_its_causes(project, opened):
    project.run(REAL, "-k", "sin and fp32")
    [document], folder = project.history, project.path / "gates"
    folder.mkdir()
    [timed] = document["benchmarks"]

    def save(day, verdicts, untimed=()):
        document["datetime"] = f"2026-02-0{day}T00:00:00+00:00"
        document["dlbench"]["verdicts"] = list(untimed)
        document["benchmarks"] = [deepcopy(timed) | {"fullname": name} for name in verdicts]
        for entry in document["benchmarks"]:
            result = entry["extra_info"]["dlbench"]
            result["timing"]["median"] = {"value": 3e-3, "low": 2.9e-3, "high": 3.1e-3}
            result["verdict"] = verdicts[entry["fullname"]]
        (folder / f"{9 - day}.json").write_text(json.dumps(document))

    def verdict(outcome, ratio, **more):
        estimate = {"value": ratio, "low": ratio - 0.02, "high": ratio + 0.02}
        return {"outcome": outcome, "ratio": estimate, "limit": 0.05, "detectable": 0.07, **more}

    causes = [
        {"kind": "copy", "text": f"a|b {HOSTILE}", "seconds": 4e-4},
        {"kind": "of a later release", "text": "sin ran twice", "seconds": 1e-4},
    ]
    explanation = {"old_seconds": 1e-3, "new_seconds": 3e-3, "causes": causes, "accounted": 0.25}
    explanation |= {"old_trace": "<b>old.json", "new_trace": "new.json"}
    verdicts = {
        "t.py::same": verdict("same", 1),
        "t.py::faster": verdict("faster", 0.5),
        "t.py::from_format_1": verdict("slower", 1.5),
        f"t.py::{HOSTILE}": verdict("slower", 3, explanation=explanation),
    }
    broken = {"fullname": "t.py::raises", "verdict": {"outcome": "not compared", "reason": HOSTILE}}
    save(1, {"t.py::mended": verdict("slower", 2)})
    save(2, verdicts, [broken])
    save(3, {"t.py::no_gate": None})
    save(4, {"t.py::impossible": verdict("slower", 0)})
    page = opened(folder)
    assert "impossible has no possible ratio" in page.inner_text("#damaged")
    assert page.inner_text("#gate h2") == "Last gate: 2 slower, 1 not compared, 1 faster, 1 same"
    assert page.locator("nav small").first.inner_text() == "4"
    rows = page.locator("#gate tbody tr:first-child:visible").all_inner_texts()
    assert [row.replace("\nt.py · limit 5%\n", "").split("\t") for row in rows[:2]] == [
        ["3.00×", "slower", HOSTILE, "2.98× to 3.02×", "1.00 ms → 3.00 ms"],
        ["1.50×", "slower", "from_format_1", "1.48× to 1.52×", "≈ 2.00 ms → 3.00 ms"],
    ]
    assert [row.split("\t")[1] for row in rows[2:]] == ["not compared", "faster"]
    explained, unexplained, not_compared, _stale = page.locator(".why").all_inner_texts()
    assert page.locator(".cause").all_inner_texts() == [cause["text"] for cause in causes]
    assert all(text in explained for text in ("+400 µs", "25% of it", "<b>old.json", "new.json"))
    assert "saved no causes" in unexplained
    assert HOSTILE in not_compared
    assert page.locator("b, img").count() == 0
    for words, found in ("a|b", "3.00×"), ("same", "1.00×"):
        page.fill("#filter", words)
        assert page.locator("#gate tbody:visible td").first.inner_text() == found
        assert page.locator("#gate tbody:visible").count() == 1


def test_what_is_left_of_a_slowdown_and_where_it_may_have_come_from(tmp_path, opened):
    (folder := tmp_path / "runs").mkdir()
    for run in range(30):
        times = {"partly": [1, 2, 1.3][run // 10], "undone": [1, 4, 1][run // 10]}
        plain(folder, run, times | ({} if 5 <= run < 20 else {"gap": 1 + 0.2 * (run > 9)}))
    plain(folder, 31, {"absurd": 1e308})
    rows = [row.split("\t") for row in opened(folder).locator("tr:visible").all_inner_texts()[1:4]]
    assert [(size, kind, when) for size, kind, _, when, _ in rows] == [
        ("+30%", "slower, partly undone", "at c000010"),
        ("+20%", "slower", "after c000004, by c000020"),
        ("4.0×", "slower, since undone", "at c000010"),
    ]


def test_a_matrix_of_releases_has_a_line_for_each_and_a_copy_is_no_run(tmp_path):
    for run in range(12):
        plain(tmp_path, run, {"it": 1 + run % 2}, python=f"3.1{run % 2}")
    shutil.copy(tmp_path / "Alpha999.json", tmp_path / "copy.json")
    found = {
        s.variant: [p.seconds for p in s.points] for s in history_reader.load([tmp_path]).series
    }
    assert found == {"Python 3.10": [1] * 6, "Python 3.11": [2] * 6}


def test_the_table(history, tmp_path):
    file = tmp_path / "out.csv"
    assert cli.main(["report", str(history), "--csv", str(file)]) == 0
    rows = list(csv.DictReader(file.read_text("utf-8-sig").splitlines()))
    assert len(rows) == 152
    assert {HOSTILE, "'=1+1"} < {row["benchmark"] for row in rows}
    [step] = (row for row in rows if row["benchmark"] == "'=1+1" and row["step"])
    assert (step["commit"], float(step["step"])) == ("c000012", pytest.approx(1.1, abs=0.01))
    assert float(step["low"]) < float(step["median"]) == pytest.approx(1.1e-3, rel=0.02)


def test_the_picture(history, tmp_path, capsys):
    command = ["report", str(history), "--image", str(file := tmp_path / "trend.svg")]
    assert cli.main([*command, "--benchmark", "flat"]) == 4
    assert "2 match" in capsys.readouterr().err
    assert cli.main([*command, "--benchmark", "script"]) == 0
    assert {HOSTILE, "+100%"} <= set(ElementTree.parse(file).getroot().itertext())


def test_a_plain_argument_starts_a_line_and_runs_that_did_not_record_it_join_the_first(project):
    source = """
        @pytest.mark.dlbench(phases="forward")
        def test_it(dlbench):
            dlbench(torch.pow, X, {})
    """
    for power in (2, 2, 3):
        project.run(source.format(power))
    oldest = min(project.path.glob(".benchmarks/dlbench/*.json"))
    document = project.read(oldest)
    del document["benchmarks"][0]["extra_info"]["dlbench"]["identity"]["arguments"]
    oldest.write_text(json.dumps(document))
    found = history_reader.load([oldest.parent]).series
    assert {one.variant: len(one.points) for one in found} == {"arguments 2": 2, "arguments 3": 1}


def test_runs_follow_their_commits_and_another_setting_is_another_line(project):
    project.run(REAL, "-k", "sin and fp32")
    assert (
        len(history_reader.load([project.path / ".benchmarks", project.path / "out.json"]).runs)
        == 1
    )
    [document], folder = project.history, project.path / "many"
    folder.mkdir()
    for name, committed, threads in ("a", 3, 1), ("b", 1, 1), ("c", 2, 8):
        document["commit_info"]["time"] = f"2026-01-0{committed}T00:00:00+00:00"
        document["benchmarks"][0]["extra_info"]["dlbench"]["timing"]["conditions"]["threads"] = (
            threads
        )
        document["datetime"] = f"2026-02-0{4 - committed}T00:00:00+00:00"
        (folder / f"{name}.json").write_text(json.dumps(document, indent=committed))
    found = {
        s.variant: [p.run.path.stem for p in s.points] for s in history_reader.load([folder]).series
    }
    assert found == {"threads 1": ["b", "a"], "threads 8": ["c"]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["runs"], "Say what to write"),
        (["nowhere", "--html", "r.html"], "There is no nowhere"),
        (["runs/cut.json", "--html", "r.html"], "no benchmark to show"),
        (["runs", "--html", "runs/Alpha999.json"], "not a run file"),
        (["runs", "--image", "a.gif"], ".svg or .png"),
        (["runs", "--image", "a.svg", "--plot", "speed"], "Did you mean 'speedup'"),
        (["runs", "--image", "a.svg", "--plot", "time"], "parametrized over two or more sizes"),
    ],
)
def test_what_cannot_be_done_is_said(history, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(history.parent)
    assert cli.main(["report", *arguments]) == 4
    assert message in capsys.readouterr().err
