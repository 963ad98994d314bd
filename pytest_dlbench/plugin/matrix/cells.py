"""The combinations that a marker declares on this machine, and what keeps each from running."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import TYPE_CHECKING

from pytest_dlbench import frameworks
from pytest_dlbench.adapter import SupportsAutograd, supports
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.plugin.marker import ALL, Marker
from pytest_dlbench.settings import Cell

if TYPE_CHECKING:
    from pytest_dlbench.adapter import Adapter


def matches(word: str | None, names: Sequence[str]) -> bool:
    return word in names or (str(word).startswith("cuda") and "cuda" in names)


class Cells:
    def __init__(self, selected: Sequence[str]) -> None:
        """If any frameworks are `selected`, no other is imported."""
        self._selected = selected
        self._cells: dict[Marker, dict[Cell, DlbenchError | str | None]] = {}

    def of(self, support: Marker) -> dict[Cell, DlbenchError | str | None]:
        if support not in self._cells:
            names = frameworks.names() if support.frameworks == (ALL,) else support.frameworks
            cells = self._cells[support] = {}
            for name in names:
                adapter, absent = self._load(name)
                inference_only = adapter is not None and not supports(adapter, SupportsAutograd)
                for (device, precision, obstacle), phase, mode in product(
                    list(self._offers(adapter, absent, support)),
                    support.phases,
                    _modes(adapter, support),
                ):
                    untrained = inference_only and phase != "forward"
                    why = obstacle or (f"{name} runs inference only" if untrained else None)
                    # What an inference engine lacks is no news, unless the test asked for it.
                    if not (inference_only and why and support.frameworks == (ALL,)):
                        cells[Cell(name, device, precision, phase, mode)] = why
        return self._cells[support]

    def _load(self, name: str) -> tuple[Adapter | None, DlbenchError | None]:
        if self._selected and name not in self._selected:
            return None, DlbenchError(f"{name} is not selected")
        try:
            return frameworks.load(name), None
        except DlbenchError as error:
            return None, error

    def _offers(
        self, adapter: Adapter | None, absent: DlbenchError | None, support: Marker
    ) -> Iterator[tuple[str, str, DlbenchError | str | None]]:
        """The devices and precisions to collect for one framework."""
        present = adapter.devices() if adapter else ["cpu"]
        devices = [d for d in present if support.devices == (ALL,) or matches(d, support.devices)]
        wanted = [
            d for d in support.devices if d != ALL and not any(matches(p, [d]) for p in present)
        ]
        every_precision = ALL in support.precisions
        for device in dict.fromkeys([*devices, *("cuda0" if d == "cuda" else d for d in wanted)]):
            for precision in support.each_precision:
                obstacle: DlbenchError | str | None = absent
                if adapter and device not in present:
                    obstacle = f"{adapter.name} sees no {device}, only {', '.join(present)}"
                elif adapter:
                    obstacle = adapter.lacks(device, precision)
                if not (every_precision and precision == "tf32" and obstacle):
                    yield device, precision, obstacle


def _modes(adapter: Adapter | None, support: Marker) -> Sequence[str | None]:
    if not (adapter and support.modes):
        return [None]
    return [mode for mode in adapter.modes if mode in support.modes or ALL in support.modes]
