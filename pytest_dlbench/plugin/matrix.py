"""Makes one test for each combination of framework, device, precision and phase."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import pytest

from pytest_dlbench import frameworks
from pytest_dlbench.errors import DlbenchError, NotInstalled
from pytest_dlbench.plugin import marker, options
from pytest_dlbench.plugin.marker import ALL, Support
from pytest_dlbench.settings import PRECISIONS, Cell


@dataclass(frozen=True)
class Place:
    """Where a test stands in the matrix. `obstacle` says why it cannot run, if it cannot."""

    cell: Cell
    support: Support
    obstacle: DlbenchError | str | None


PLACE = pytest.StashKey[Place]()


def _matches(word: str, names: Sequence[str]) -> bool:
    return word in names or (word.startswith("cuda") and "cuda" in names)


class Matrix:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.sweeps_threads = False
        self._named = options.named(config)
        self._cells: dict[Support, dict[Cell, DlbenchError | str | None]] = {}

    def require_named_to_exist(self) -> None:
        try:
            for axis, words in self._named.items():
                for word in words:
                    marker.require_known(axis, word)
            for name in self._named["framework"]:
                frameworks.load(name)
        except DlbenchError as error:
            raise pytest.UsageError(f"dlbench: {error}") from None
        rare = [("device", word) for word in self._named["device"] if word != "cpu"]
        rare += [("precision", word) for word in self._named["precision"] if word == "tf32"]
        if rare:
            devices = tuple(self._named["device"]) or (ALL,)
            everything = self._cells_of(Support(tuple(frameworks.names()), devices, PRECISIONS))
            for axis, word in rare:
                self._require_runnable(axis, word, list(everything.items()))

    def parametrize(self, metafunc: pytest.Metafunc) -> None:
        # pytest has no public way to see the marks of the parameter sets made so far.
        own_marks = [call.marks for call in metafunc._calls] or [[]]
        try:
            supports = [_support(metafunc.definition, marks) for marks in own_marks]
        except DlbenchError as error:
            raise pytest.Collector.CollectError(f"{metafunc.definition.nodeid}: {error}") from None
        used = [name for name in options.AXES if name in metafunc.fixturenames]
        cells = [cell for support in dict.fromkeys(supports) for cell in self._cells_of(support)]
        rows = list(dict.fromkeys(_words(cell, used) for cell in cells))
        metafunc.parametrize(used, rows, indirect=True, ids=["-".join(row) for row in rows])
        counts = list(
            dict.fromkeys(n for support in supports for n in self._thread_counts(support))
        )
        if any(counts) and "dl_threads" in metafunc.fixturenames:
            self.sweeps_threads = True
            ids = [f"threads{count or ''}" for count in counts]
            metafunc.parametrize("dl_threads", counts, indirect=True, ids=ids)

    def _thread_counts(self, support: Support) -> Sequence[int | None]:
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
        for cell, obstacle in self._cells_of(support).items():
            if _words(cell, used) == row:
                node.stash[PLACE] = Place(cell, support, obstacle)
                if isinstance(obstacle, str | NotInstalled):
                    node.add_marker(pytest.mark.skip(reason=f"dlbench: {obstacle}"))
                return True
        return False

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> None:
        unwanted = {item for item in items if PLACE in item.stash and not self._wanted(item)}
        if unwanted:
            self._config.hook.pytest_deselected(items=[item for item in items if item in unwanted])
            items[:] = [item for item in items if item not in unwanted]
        if session.testsfailed or hasattr(self._config, "workerinput"):
            return  # A collection error says more, and an xdist worker cannot report a usage error.
        places = [item.stash[PLACE] for item in items if PLACE in item.stash]
        for axis, words in self._named.items():
            for word in words:
                self._require_runnable(axis, word, [(p.cell, p.obstacle) for p in places])

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        obstacle = item.stash[PLACE].obstacle if PLACE in item.stash else None
        if isinstance(obstacle, DlbenchError) and not isinstance(obstacle, NotInstalled):
            pytest.fail(str(obstacle), pytrace=False)

    def _wanted(self, item: pytest.Item) -> bool:
        used = item.callspec.params  # type: ignore[attr-defined]
        return all(
            _matches(getattr(item.stash[PLACE].cell, axis), words)
            for axis, words in self._named.items()
            if words and f"dl_{axis}" in used
        )

    def _require_runnable(self, axis: str, word: str, cells: Sequence[tuple[Cell, Any]]) -> None:
        obstacles = [why for cell, why in cells if _matches(getattr(cell, axis), [word])]
        if None in obstacles:
            return
        reasons = "; ".join(dict.fromkeys(map(str, obstacles))) or (
            f"no selected test declares it. Add it to the marker's {axis}s=, or drop the option"
        )
        raise pytest.UsageError(f"dlbench: --dl-{axis} {word} cannot run: {reasons}.")

    def _cells_of(self, support: Support) -> dict[Cell, DlbenchError | str | None]:
        if support not in self._cells:
            names = frameworks.names() if support.frameworks == (ALL,) else support.frameworks
            cells = self._cells[support] = {}
            for name in names:
                for device, precision, obstacle in self._offers(name, support):
                    for phase in support.phases:
                        excuse = support.why_forward_only(name, device, precision)
                        skipped = excuse if phase != "forward" else None
                        cells[Cell(name, device, precision, phase)] = obstacle or skipped
        return self._cells[support]

    def _offers(
        self, name: str, support: Support
    ) -> Iterator[tuple[str, str, DlbenchError | str | None]]:
        """The devices and precisions to collect for one framework."""
        adapter, absent = None, None
        if self._named["framework"] and name not in self._named["framework"]:
            absent = DlbenchError(f"{name} is not selected")  # And so is never imported.
        else:
            try:
                adapter = frameworks.load(name)
            except DlbenchError as error:
                absent = error
        present = adapter.devices() if adapter else ["cpu"]
        devices = [d for d in present if support.devices == (ALL,) or _matches(d, support.devices)]
        wanted = [
            d for d in support.devices if d != ALL and not any(_matches(p, [d]) for p in present)
        ]
        every_precision = support.precisions == (ALL,)
        for device in dict.fromkeys([*devices, *("cuda0" if d == "cuda" else d for d in wanted)]):
            for precision in PRECISIONS if every_precision else support.precisions:
                obstacle: DlbenchError | str | None = absent
                if adapter and device not in present:
                    obstacle = f"{name} sees no {device}, only {', '.join(present)}"
                elif adapter:
                    obstacle = adapter.lacks(device, precision)
                if not (every_precision and precision == "tf32" and obstacle):
                    yield device, precision, obstacle


def _words(cell: Cell, fixtures: Sequence[str]) -> tuple[str, ...]:
    return tuple(
        word for name, word in zip(options.AXES, astuple(cell), strict=True) if name in fixtures
    )


def _support(node: Any, param_marks: Sequence[pytest.Mark]) -> Support:
    return marker.read(
        [*(mark for parent in node.listchain() for mark in parent.own_markers), *param_marks]
    )
