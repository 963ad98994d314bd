"""The cells that a marker declares on this machine, and what keeps each from running."""

from collections.abc import Iterator, Sequence
from itertools import product

from pytest_dlbench import frameworks
from pytest_dlbench.adapter import Adapter, SupportsAutograd, supports
from pytest_dlbench.decoding import SupportsDecoding
from pytest_dlbench.errors import DlbenchError, NotInstalled
from pytest_dlbench.plugin import id_words
from pytest_dlbench.plugin.items import Obstacle
from pytest_dlbench.plugin.marker import ALL, Marker
from pytest_dlbench.settings import DECODING_PHASES, Cell

# In the order of their tests. A cell that can run has no obstacle.
Cells = dict[Cell, Obstacle | None]


def declared_cells(marker: Marker, named_frameworks: Sequence[str]) -> Cells:
    """If the command line names any frameworks, no other is imported."""
    cells: Cells = {}
    for name in frameworks.names() if marker.frameworks == (ALL,) else marker.frameworks:
        if named_frameworks and name not in named_frameworks:
            obstacle = Obstacle(f"{name} is not selected", fails=True)
            cells |= _cells_without_adapter(name, marker, obstacle)
            continue
        try:
            adapter = frameworks.load(name)
        except DlbenchError as error:
            obstacle = Obstacle(str(error), fails=not isinstance(error, NotInstalled))
            cells |= _cells_without_adapter(name, marker, obstacle)
        else:
            cells |= _cells_of_adapter(name, adapter, marker)
    return cells


def _cells_without_adapter(name: str, marker: Marker, obstacle: Obstacle) -> Cells:
    """A framework that is absent still gets its tests, so that the report says it is absent."""
    devices = _devices(marker, present=["cpu"])
    return {
        Cell(name, device, precision, phase): obstacle
        for device, precision, phase in product(devices, marker.each_precision, marker.phases)
        if not _is_only_where_it_exists(precision, marker)
    }


def _cells_of_adapter(name: str, adapter: Adapter, marker: Marker) -> Cells:
    inference_only = not supports(adapter, SupportsAutograd)
    cells: Cells = {}
    for device, precision, device_obstacle in _devices_and_precisions(adapter, marker):
        for phase, mode in product(marker.phases, _modes(adapter, marker)):
            obstacle = device_obstacle or _phase_obstacle(name, adapter, phase)
            if obstacle and inference_only and marker.frameworks == (ALL,):
                continue  # What an inference engine lacks is no news, unless the test names it.
            cells[Cell(name, device, precision, phase, mode)] = obstacle
    return cells


def _phase_obstacle(name: str, adapter: Adapter, phase: str) -> Obstacle | None:
    if phase in DECODING_PHASES and not supports(adapter, SupportsDecoding):
        return Obstacle(f"{name} cannot run a model against a cache")
    if phase != "forward" and not supports(adapter, SupportsAutograd):
        return Obstacle(f"{name} runs inference only")
    return None


def _devices_and_precisions(
    adapter: Adapter, marker: Marker
) -> Iterator[tuple[str, str, Obstacle | None]]:
    present = adapter.devices()
    for device, precision in product(_devices(marker, present), marker.each_precision):
        obstacle = None
        if device not in present:
            reason = f"{adapter.name} sees no {device}, only {', '.join(present)}"
            obstacle = Obstacle(reason, is_missing_device=True)
        elif lacking := adapter.lacks(device, precision):
            obstacle = Obstacle(lacking)
        if not (obstacle and _is_only_where_it_exists(precision, marker)):
            yield device, precision, obstacle


def _devices(marker: Marker, present: Sequence[str]) -> list[str]:
    """The marker's devices that are present, and then those that it names in vain."""
    devices = [device for device in present if marker.takes_device(device)]
    for name in marker.devices:
        if name != ALL and not any(id_words.is_among(device, [name]) for device in present):
            devices.append("cuda0" if name == "cuda" else name)
    return list(dict.fromkeys(devices))


def _is_only_where_it_exists(precision: str, marker: Marker) -> bool:
    """Most devices lack TF32, and precisions="all" would fill the report with its skips."""
    return precision == "tf32" and ALL in marker.precisions


def _modes(adapter: Adapter, marker: Marker) -> Sequence[str | None]:
    if not marker.modes:
        return [None]
    return [mode for mode in adapter.modes if mode in marker.modes or ALL in marker.modes]
