"""A trend, or a table's plots, as an SVG or PNG file for a README or a pull request."""

import textwrap
from collections.abc import Mapping, Sequence

from pytest_dlbench.compare.trends import Trend
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.report import labels
from pytest_dlbench.report.page import result_list, trend_charts, vega
from pytest_dlbench.report.page.charts import Chart, series_note
from pytest_dlbench.report.page.vega import Spec
from pytest_dlbench.results.series import History, Series

_MOST_LISTED = 12
_MOST_PLOTS = 8
# In pixels, for a chart alone and for each of several. A caption takes about 6 for a letter.
_WIDTH, _WIDTH_BESIDE_ANOTHER = 640, 400
_LETTER_WIDTH = 6
_NO_PLOT = "A plot takes a test that is parametrized over two or more sizes."


def draw(
    history: History, trends: Mapping[Series, Trend], words: str, kinds: Sequence[str], suffix: str
) -> bytes:
    """Draws the plots of these kinds whose captions have all these words.

    With no kind, it draws the one trend that has them, or else the plots of time.
    """
    import vl_convert

    every_trend = [] if kinds else trend_charts.with_trends(history)
    matching = _matching_trends(every_trend, words)
    if len(matching) == 1:
        [series] = matching
        chart = trend_charts.chart(series, trends[series], trend_charts.run_positions(history))
        spec = _captioned(chart, _WIDTH)
        spec["datasets"] = {"runs": trend_charts.runs_dataset(history)}
    else:
        sheets = result_list.sheets(history)
        plots = [
            plot for sheet in sheets for kind, plot in sheet.plots if kind in (kinds or ["time"])
        ]
        chosen = [plot for plot in plots if _has_all(f"{_caption(plot)} {plot.words}", words)]
        if every_trend and not chosen:
            raise _no_one_trend(matching, every_trend)
        spec = _side_by_side(_few_enough(chosen, plots))
    # It brings its own background, since a README may be shown on a dark one.
    config = vega.THEMES["light"] | {"background": "white", "font": "sans-serif"}
    spec |= {"padding": 12, "config": config}
    if suffix == ".png":
        return vl_convert.vegalite_to_png(spec, scale=2)
    return vl_convert.vegalite_to_svg(spec).encode()


def _captioned(chart: Chart, width: int) -> Spec:
    subtitle = textwrap.wrap(chart.note, width // _LETTER_WIDTH)
    title = {"text": chart.title, "subtitle": subtitle, "offset": 10}
    return chart.spec | {"width": width, "title": title}


def _side_by_side(plots: Sequence[Chart]) -> Spec:
    if len(plots) == 1:
        return _captioned(plots[0], _WIDTH)
    apart = dict.fromkeys(("color", "shape"), "independent")
    return {
        "concat": [_captioned(plot, _WIDTH_BESIDE_ANOTHER) for plot in plots],
        "columns": 2,
        "spacing": 32,
        "resolve": {"scale": apart, "legend": apart},
    }


def _matching_trends(every: Sequence[Series], words: str) -> list[Series]:
    """A series whose name is exactly `words` wins over those that merely contain them."""
    matching = [one for one in every if _has_all(f"{one.name} {series_note(one)}", words)]
    exact = [one for one in matching if words in (one.name, labels.without_file(one.name))]
    return exact or matching


def _no_one_trend(matching: Sequence[Series], every: Sequence[Series]) -> DlbenchError:
    names = [f"{labels.without_file(one.name)} · {series_note(one)}" for one in matching or every]
    return DlbenchError(
        f"An image shows one trend, and {len(matching)} match. "
        f"Choose one with --benchmark WORDS, from:{_listed(names)}"
    )


def _few_enough(chosen: list[Chart], every: Sequence[Chart]) -> list[Chart]:
    if not every:
        raise DlbenchError(
            f"There is no such plot. {_NO_PLOT} A plot of the speed-up also takes a second "
            "implementation, and a trend takes two runs."
        )
    if not 1 <= len(chosen) <= _MOST_PLOTS:
        raise DlbenchError(
            f"An image shows 1 to {_MOST_PLOTS} plots, and {len(chosen)} match. "
            f"Choose with --benchmark WORDS, from:{_listed(list(map(_caption, chosen or every)))}"
        )
    return chosen


def _caption(chart: Chart) -> str:
    return f"{chart.title} · {chart.note}"


def _listed(names: Sequence[str]) -> str:
    return "".join(f"\n  {name}" for name in names[:_MOST_LISTED])


def _has_all(text: str, words: str) -> bool:
    return all(word in text.lower() for word in words.lower().split())
