"""The three things that a report can be."""

import csv
import io
import json
from collections.abc import Mapping
from importlib.resources import files

from pytest_dlbench.compare.trends import Changes
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.report.page import charts, latest, learning, trends
from pytest_dlbench.report.page.charts import View
from pytest_dlbench.report.spreadsheet import as_text
from pytest_dlbench.results.series import RATES, History, Series

Found = Mapping[Series, Changes]
_WORDS = ("framework", "device", "precision", "phase", "mode")


def _views(history: History, found: Found, trending: list[Series]) -> list[View]:
    places = {run: at for at, run in enumerate(history.runs)}
    newest = {
        (s.name, s.hardware): s
        for s in sorted(history.series, key=lambda s: places[s.points[-1].run])
    }
    current = sorted(newest.values(), key=history.series.index)
    timed = latest.timed(current)
    every = {
        "Trends": (
            "The median and its 95% interval in each run. An upright line is a step, or if "
            "it is grey, a new library or driver. A sloping one is creep.",
            (trends.chart(series, found[series], places) for series in trending),
        ),
        "Side by side": (
            "Each benchmark's last result, with its 95% interval. Further left is faster.",
            latest.side_by_side(timed),
        ),
        "Samples": (
            "The last run's samples. The line is their median.",
            latest.distributions(current),
        ),
        "Roofline": (
            "Against the ceilings that were measured on each device.",
            latest.rooflines(timed),
        ),
        "Scaling": (
            "With the batch, with the ranks, and with time under load.",
            (*latest.batch_scaling(timed), *learning.rank_scaling(timed), *latest.sustained(timed)),
        ),
        "Bandwidth": ("Each collective, by the size of its message.", learning.bandwidths(timed)),
        "Rank to rank": (
            "Each pair of ranks in turn, while the others wait.",
            learning.matrices(timed),
        ),
        "Loss": (
            "The first seed of each training run: its first batch, and then each epoch's mean.",
            learning.losses(timed),
        ),
        "Failed checks": (
            "Where in the tensor the errors lie. A red cell is not finite.",
            latest.error_maps(history.failed),
        ),
    }
    views = [View(name, about, list(made)) for name, (about, made) in every.items()]
    return [view for view in views if view.charts]


def html(history: History, found: Found) -> str:
    import vl_convert

    trending = [series for series in history.series if series.points[1:]]
    changes = list(trends.failures(history))
    for position, series in enumerate(trending):
        changes += trends.changes(series, found[series], position, history.runs)
    first, last = (
        trends.date(how(history.runs, key=lambda run: run.when))[:10] for how in (min, max)
    )
    counts = {
        "run": len(history.runs),
        "benchmark": len({series.name for series in history.series}),
    }
    facts = [f"{count:,} {what}{'s' * (count != 1)}" for what, count in counts.items()]
    data = {
        "about": " · ".join([*facts, first if first == last else f"{first} to {last}"]),
        "damaged": history.damaged,
        "changes": sorted(changes, key=lambda change: change.rank),
        "views": _views(history, found, trending),
        "runs": trends.runs(history),
        "themes": charts.THEMES,
    }
    # With no "<" in it, nothing that a user has named can end the script that holds it.
    text = json.dumps(data, default=vars, separators=(",", ":")).replace("<", "\\u003c")
    own = files(__package__)
    head, tail = own.joinpath("page.html").read_text("utf-8").split("<!-- scripts -->")
    library = vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;").replace(
        "</script", "<\\/script"
    )
    scripts = f'<script type="application/json" id="data">{text}</script>\n'
    scripts += (
        f"<script>{library}</script>\n<script>{own.joinpath('page.js').read_text('utf-8')}</script>"
    )
    return head + scripts + tail


def table(history: History, found: Found) -> str:
    """A row for each benchmark in each run. Times are seconds."""
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    own = ("date", "commit", "file", "median", "low", "high", *RATES, "checked", "versions", "step")
    writer.writerow(("benchmark", "hardware", "variant", *_WORDS, *own, "creep"))
    runs = {
        run: [as_text(t) for t in (trends.date(run), run.commit, run.path.name)]
        for run in history.runs
    }
    texts: dict[int, object] = {}
    for series in history.series:
        changes = found[series]
        names = (series.name, series.hardware, series.variant, *map(series.setting.get, _WORDS))
        fixed, steps = list(map(as_text, names)), {step.at: step.ratio for step in changes.steps}
        for at, point in enumerate(series.points):
            if (key := id(point.versions)) not in texts:
                texts[key] = as_text(", ".join(map(" ".join, point.versions.items())))
            creep = changes.creep.ratio if changes.creep and at == changes.creep.end else None
            figures = (
                *point[1:4],
                *point.rates,
                int(point.checked),
                texts[key],
                steps.get(at),
                creep,
            )
            writer.writerow((*fixed, *runs[point.run], *figures))
    return out.getvalue()


def image(history: History, found: Found, words: str, suffix: str) -> bytes:
    """The one trend whose name and machine have all these words."""
    import vl_convert

    def text(series: Series) -> str:
        return f"{series.name} {charts.where(series)}".lower()

    trending = [series for series in history.series if series.points[1:]]
    chosen = [s for s in trending if all(word in text(s) for word in words.lower().split())]
    exact = [series for series in chosen if words in (series.name, charts.short(series.name))]
    if len(chosen := exact or chosen) != 1:
        listed = "".join(
            f"\n  {charts.short(s.name)} · {charts.where(s)}" for s in (chosen or trending)[:12]
        )
        advice = (
            f"Choose one with --benchmark WORDS, from:{listed}"
            if trending
            else "That takes two runs."
        )
        raise DlbenchError(f"An image shows one trend, and {len(chosen)} match. {advice}")
    chart = trends.chart(
        chosen[0], found[chosen[0]], {run: at for at, run in enumerate(history.runs)}
    )
    spec = chart.spec | {"width": 640, "padding": 12, "datasets": {"runs": trends.runs(history)}}
    spec["title"] = {"text": chart.title, "subtitle": chart.note, "offset": 10}
    # A README may be shown on either ground.
    spec["config"] = charts.THEMES["light"] | {"background": "white", "font": "sans-serif"}
    if suffix == ".png":
        return vl_convert.vegalite_to_png(spec, scale=2)
    return vl_convert.vegalite_to_svg(spec).encode()
