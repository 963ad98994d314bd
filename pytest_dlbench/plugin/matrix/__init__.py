"""Makes one test for each combination of framework, device, precision and phase."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pytest

from pytest_dlbench import frameworks
from pytest_dlbench.errors import DlbenchError, NotInstalled
from pytest_dlbench.plugin import marker, options, validation
from pytest_dlbench.plugin.items import VARIANT, Variant, obstacle_of
from pytest_dlbench.plugin.marker import ALL, Marker
from pytest_dlbench.plugin.matrix.cells import Cells, matches
from pytest_dlbench.plugin.matrix.selection import Selection
from pytest_dlbench.plugin.worker.task import WORKER_TASK
from pytest_dlbench.settings import PRECISIONS, Cell

if TYPE_CHECKING:
    from pytest_dlbench.plugin.matrix.ranks import Formations
    from pytest_dlbench.workers.ranks.launchers import Launcher


class Matrix:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.needs_workers = False
        self.launcher: Launcher | None = None  # Once a test has asked for ranks.
        self._named = options.named(config)
        self._selection = Selection(config)
        self._left_out = 0
        self._on_gpus: set[str] = set()
        self._cells = Cells(self._named["framework"])

    @cached_property
    def _formations(self) -> Formations:
        from pytest_dlbench.plugin.matrix.ranks import Formations

        return Formations(self._config)

    def require_named_to_exist(self) -> None:
        try:
            for axis, words in self._named.items():
                for word in words:
                    marker.require_known(axis, word)
            for name in self._named["framework"]:
                frameworks.load(name)
            names = [data.name for data in self._selection.named_data]
            if len(set(names)) < len(names):
                raise DlbenchError("--dl-data names one data set twice. Run them one at a time.")
            own = [model for model in self._selection.named_models if model.is_users]
            if self._config.getoption("dl_input") and not own:
                raise DlbenchError("--dl-input is for your own model. Name it with --dl-model.")
        except DlbenchError as error:
            raise pytest.UsageError(f"dlbench: {error}") from None
        rare = [("device", word) for word in self._named["device"] if word != "cpu"]
        rare += [("precision", word) for word in self._named["precision"] if word == "tf32"]
        if rare:
            devices = tuple(self._named["device"]) or (ALL,)
            everything = self._cells.of(Marker(tuple(frameworks.names()), devices, PRECISIONS))
            for axis, word in rare:
                self._require_runnable(axis, word, list(everything.items()))

    def parametrize(self, metafunc: pytest.Metafunc) -> None:
        # pytest has no public way to see the marks of the parameter sets made so far.
        own_marks = [call.marks for call in metafunc._calls] or [[]]
        try:
            supports = [_support(metafunc.definition, marks) for marks in own_marks]
            wants_data = "dl_data" in metafunc.fixturenames
            data = [d for s in supports if wants_data for d in self._selection.data(s)]
            ranks = list(dict.fromkeys(n for s in supports for n in self._rank_counts(s)))
        except DlbenchError as error:
            raise pytest.Collector.CollectError(f"{metafunc.definition.nodeid}: {error}") from None
        if "dl_model" in metafunc.fixturenames:
            models = self._selection.models(supports)
            metafunc.parametrize("dl_model", models, indirect=True, ids=list(map(str, models)))
        if wants_data:
            # With none, pytest would report a skip. `admit` drops the placeholder instead.
            sets: list[Any] = list(dict.fromkeys(data)) or [None]
            metafunc.parametrize("dl_data", sets, indirect=True, ids=list(map(str, sets)))
        self.needs_workers |= any(support.contest for support in supports)
        used = [name for name in options.AXES if name in metafunc.fixturenames]
        if not any(support.modes for support in supports) and "dl_mode" in used:
            used.remove("dl_mode")
        cells = [cell for support in dict.fromkeys(supports) for cell in self._cells.of(support)]
        self._on_gpus |= {cell.framework for cell in cells if cell.device != "cpu"}
        self.needs_workers |= len(self._on_gpus) > 1
        rows = list(dict.fromkeys(_words(cell, used) for cell in cells))
        metafunc.parametrize(
            used, rows, indirect=True, ids=["-".join(filter(None, row)) for row in rows]
        )
        counts = list(
            dict.fromkeys(n for support in supports for n in self._thread_counts(support))
        )
        if any(counts) and "dl_threads" in metafunc.fixturenames:
            self.needs_workers = True
            ids = [f"threads{count or ''}" for count in counts]
            metafunc.parametrize("dl_threads", counts, indirect=True, ids=ids)
        if any(ranks) and "dl_ranks" in metafunc.fixturenames:
            self.needs_workers, self.launcher = True, self._formations.launcher
            ids = [f"ranks{count or ''}" for count in ranks]
            metafunc.parametrize("dl_ranks", ranks, indirect=True, ids=ids)

    def _rank_counts(self, support: Marker) -> Sequence[int | None]:
        return self._formations.counts(support) if support.ranks else [None]

    def _thread_counts(self, support: Marker) -> Sequence[int | None]:
        """The counts that get a test each. A single one as an option is only a setting."""
        asked = self._config.getoption("dl_threads") or ()
        return (asked if len(asked) > 1 or (support.threads and asked) else support.threads) or [
            None
        ]

    def admit(self, node: Any) -> bool:
        """Whether a test is wanted. Each parameter set was offered the cells of all the others."""
        params = getattr(getattr(node, "callspec", None), "params", {})
        used = [name for name in options.AXES if name in params]
        if not used:
            return True
        support, row = _support(node, node.callspec.marks), tuple(params[name] for name in used)
        if "dl_threads" in params and params["dl_threads"] not in self._thread_counts(support):
            return False
        if support.sustained and not self._config.getoption("dl_sustain"):
            return False
        if "dl_ranks" in params and params["dl_ranks"] not in self._rank_counts(support):
            return False
        model, data = params.get("dl_model"), params.get("dl_data")
        if "dl_data" in params and not self._selection.can_feed(data, support, model):
            return False
        if model and not self._selection.suits(model, support, params["dl_framework"]):
            return False
        for cell, obstacle in self._cells.of(support).items():
            if _words(cell, used) == row:
                name = model.name if model else None
                if cell.phase != "forward":
                    obstacle = obstacle or support.why_forward_only(cell, name)
                rank_layout = None
                if (count := params.get("dl_ranks")) and not obstacle:
                    rank_layout = self._formations.of(support, cell, count, str(node.nodeid))
                    if rank_layout is None:
                        return False
                    obstacle = self._formations.obstacle(rank_layout)
                if not (obstacle or rank_layout) and "dlbench" in node.fixturenames:
                    swept = params.get("dl_threads") is not None
                    obstacle = validation.worker_obstacle(self._config, support.contest, swept)
                node.stash[VARIANT] = Variant(
                    cell, support, obstacle, name, data and data.name, rank_layout
                )
                if isinstance(obstacle, str | NotInstalled):
                    node.add_marker(pytest.mark.skip(reason=f"dlbench: {obstacle}"))
                return True
        return False

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> None:
        placed = [item for item in items if VARIANT in item.stash]
        unwanted = {item for item in placed if not self._wanted(item)}
        for item in placed:
            place = item.stash[VARIANT]
            if item not in unwanted and not self._selection.covers(
                place.marker, place.cell, place.model, item.name
            ):
                unwanted.add(item)
                self._left_out += 1
        if unwanted:
            self._config.hook.pytest_deselected(items=[item for item in items if item in unwanted])
            items[:] = [item for item in items if item not in unwanted]
        if (
            session.testsfailed
            or hasattr(self._config, "workerinput")
            or WORKER_TASK in self._config.stash
        ):
            return  # A collection error says more, and a worker leaves usage errors to its parent.
        places = [item.stash[VARIANT] for item in items if VARIANT in item.stash]
        self._require_options_to_apply(places)

    def _require_options_to_apply(self, places: Sequence[Variant]) -> None:
        for axis, words in self._named.items():
            for word in words:
                self._require_runnable(axis, word, [(p.cell, p.obstacle) for p in places])

        needs = {
            "dl_sustain": any(place.marker.sustained for place in places)
            or "a test marked sustained=",
            "dl_cache": any(place.cell.device != "cpu" for place in places) or "a test on a GPU",
        }
        needs["dl_energy"] = needs["dl_cache"]
        needs["dl_ranks"] = needs["dl_hosts"] = (
            any(p.rank_layout for p in places) or "a test on ranks"
        )
        for option, met in needs.items():
            if self._config.getoption(option) and met is not True:
                flag = option.replace("_", "-")
                raise pytest.UsageError(f"dlbench: --{flag} needs {met}, and none is selected.")
        chosen: dict[str, Sequence[Any]] = {
            "model": self._selection.named_models,
            "data": self._selection.named_data,
        }
        for axis, name in ((axis, one.name) for axis, named in chosen.items() for one in named):
            reasons = [place.obstacle for place in places if getattr(place, axis) == name]
            if None not in reasons:
                why = "; ".join(dict.fromkeys(map(str, reasons))) or "no selected test takes it"
                why += ". Name a model that can with --dl-model" * (axis == "data" and not reasons)
                raise pytest.UsageError(f"dlbench: --dl-{axis} {name} cannot run: {why}.")

    def pytest_report_collectionfinish(self) -> list[str]:
        if not self._left_out or self._config.getoption("keyword"):
            return []
        return [
            f"dlbench: {self._left_out} more benchmarks run with --dl-all, or when they are named."
        ]

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        obstacle = obstacle_of(item)
        if isinstance(obstacle, DlbenchError) and not isinstance(obstacle, NotInstalled):
            pytest.fail(str(obstacle), pytrace=False)

    def _wanted(self, item: pytest.Item) -> bool:
        used = item.callspec.params  # type: ignore[attr-defined]
        place, models = item.stash[VARIANT], [model.name for model in self._selection.named_models]
        if self._selection.named_data and not place.data:
            return False
        return (not models or place.model in models) and all(
            matches(getattr(place.cell, axis), words)
            for axis, words in self._named.items()
            if words and (f"dl_{axis}" in used or axis == "mode")
        )

    def _require_runnable(self, axis: str, word: str, cells: Sequence[tuple[Cell, Any]]) -> None:
        obstacles = [why for cell, why in cells if matches(getattr(cell, axis), [word])]
        if None in obstacles:
            return
        reasons = "; ".join(dict.fromkeys(map(str, obstacles))) or (
            f"no selected test declares it. Add it to the marker's {axis}s=, or drop the option"
        )
        if axis == "device" and word != "cpu" and " sees no " in reasons:
            from pytest_dlbench.devices.driver import why_no_gpu

            reasons += f". The cause: {why_no_gpu()}. `dlbench doctor` says more"
        raise pytest.UsageError(f"dlbench: --dl-{axis} {word} cannot run: {reasons}.")


def _words(cell: Cell, fixtures: Sequence[str]) -> tuple[str | None, ...]:
    return tuple(
        word for name, word in zip(options.AXES, astuple(cell), strict=True) if name in fixtures
    )


def _support(node: Any, param_marks: Sequence[pytest.Mark]) -> Marker:
    return marker.read(
        [*(mark for parent in node.listchain() for mark in parent.own_markers), *param_marks]
    )
