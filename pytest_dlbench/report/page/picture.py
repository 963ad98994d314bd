"""One trend as an SVG or PNG file, such as for a README."""

from collections.abc import Mapping

from pytest_dlbench.compare.trends import Trend
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.report import labels
from pytest_dlbench.report.page import trend_charts, vega
from pytest_dlbench.report.page.charts import series_note
from pytest_dlbench.results.series import History, Series

_MOST_LISTED = 12


def draw(history: History, trends: Mapping[Series, Trend], words: str, suffix: str) -> bytes:
    """Draws the one trend whose name and machine have all these words."""
    import vl_convert

    series = _choose(trend_charts.with_trends(history), words)
    chart = trend_charts.chart(series, trends[series], trend_charts.run_positions(history))
    spec = chart.spec | {
        "width": 640,
        "padding": 12,
        "datasets": {"runs": trend_charts.runs_dataset(history)},
        "title": {"text": chart.title, "subtitle": chart.note, "offset": 10},
        # It brings its own background, since a README may be shown on a dark one.
        "config": vega.THEMES["light"] | {"background": "white", "font": "sans-serif"},
    }
    if suffix == ".png":
        return vl_convert.vegalite_to_png(spec, scale=2)
    return vl_convert.vegalite_to_svg(spec).encode()


def _choose(every: list[Series], words: str) -> Series:
    """A series whose name is exactly `words` wins over those that merely contain them."""
    if not every:
        raise DlbenchError("An image shows one trend, and 0 match. That takes two runs.")
    matching = [series for series in every if _has_all(series, words)]
    exact = [one for one in matching if words in (one.name, labels.without_file(one.name))]
    chosen = exact or matching
    if len(chosen) == 1:
        return chosen[0]
    listed = "".join(
        f"\n  {labels.without_file(series.name)} · {series_note(series)}"
        for series in (chosen or every)[:_MOST_LISTED]
    )
    raise DlbenchError(
        f"An image shows one trend, and {len(chosen)} match. "
        f"Choose one with --benchmark WORDS, from:{listed}"
    )


def _has_all(series: Series, words: str) -> bool:
    text = f"{series.name} {series_note(series)}".lower()
    return all(word in text for word in words.lower().split())
