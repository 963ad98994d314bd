"""Refuses an option that names what cannot run. Otherwise a run that timed nothing would pass."""

from collections.abc import Iterable, Sequence

from pytest_dlbench import frameworks
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.plugin import id_words
from pytest_dlbench.plugin.items import Obstacle, Variant
from pytest_dlbench.plugin.marker import ALL, Marker
from pytest_dlbench.plugin.matrix.axes import Axes
from pytest_dlbench.settings import PRECISIONS, Cell

_NO_TEST_TAKES_IT = "no selected test takes it"


def refuse_before_collection(axes: Axes) -> None:
    """Raise DlbenchError if the command line names something that this machine does not have."""
    for axis, words in axes.named.items():
        for word in words:
            id_words.require_known(axis, word)
    for name in axes.named["framework"]:
        frameworks.load(name)
    data_names = [data.name for data in axes.named_data]
    if len(set(data_names)) < len(data_names):
        raise DlbenchError("--dl-data names one data set twice. Run them one at a time.")
    takers = [model for model in axes.named_models if model.takes_dl_input]
    if axes.config.getoption("dl_input") and not takers:
        raise DlbenchError(
            "--dl-input is for your own model, an .onnx file, hf:NAME or timm:NAME. "
            "Name one with --dl-model."
        )
    _require_named_gpus(axes)


def refuse_after_collection(axes: Axes, variants: Sequence[Variant]) -> None:
    """Raise DlbenchError if an option would have no effect on the tests that are to run."""
    cells = [(variant.cell, variant.obstacle) for variant in variants]
    for axis, words in axes.named.items():
        for word in words:
            _require_runnable_cell(axis, word, cells)
    _require_kinds_of_test(axes, variants)
    for model in axes.named_models:
        obstacles = [variant.obstacle for variant in variants if variant.model == model.name]
        _require_runnable(f"--dl-model {model.name}", obstacles, if_no_test=_NO_TEST_TAKES_IT)
    for data in axes.named_data:
        obstacles = [variant.obstacle for variant in variants if variant.data == data.name]
        advice = f"{_NO_TEST_TAKES_IT}. Name a model that can with --dl-model"
        _require_runnable(f"--dl-data {data.name}", obstacles, if_no_test=advice)


def _require_named_gpus(axes: Axes) -> None:
    """A named GPU, or TF32, must exist in some framework. Finding out imports them all."""
    gpus = [device for device in axes.named["device"] if device != "cpu"]
    names_tf32 = "tf32" in axes.named["precision"]
    if not (gpus or names_tf32):
        return
    everything = Marker(
        frameworks=tuple(frameworks.names()),
        devices=tuple(axes.named["device"]) or (ALL,),
        precisions=PRECISIONS,
    )
    cells = axes.cells(everything).items()
    for gpu in gpus:
        _require_runnable_cell("device", gpu, cells)
    if names_tf32:
        _require_runnable_cell("precision", "tf32", cells)


def _require_kinds_of_test(axes: Axes, variants: Sequence[Variant]) -> None:
    has_sustained = any(variant.marker.sustained for variant in variants)
    has_gpu = any(variant.cell.device != "cpu" for variant in variants)
    has_ranks = any(variant.rank_layout for variant in variants)
    for name, is_met, kind_of_test in (
        ("sustain", has_sustained, "a test marked sustained="),
        ("cache", has_gpu, "a test on a GPU"),
        ("energy", has_gpu, "a test on a GPU"),
        ("ranks", has_ranks, "a test on ranks"),
        ("hosts", has_ranks, "a test on ranks"),
    ):
        if axes.config.getoption(f"dl_{name}") and not is_met:
            raise DlbenchError(f"--dl-{name} needs {kind_of_test}, and none is selected.")


def _require_runnable_cell(
    axis: str, word: str, cells: Iterable[tuple[Cell, Obstacle | None]]
) -> None:
    obstacles = [
        obstacle for cell, obstacle in cells if id_words.is_among(getattr(cell, axis), [word])
    ]
    _require_runnable(
        f"--dl-{axis} {word}",
        obstacles,
        if_no_test=(
            f"no selected test declares it. Add it to the marker's {axis}s=, or drop the option"
        ),
        names_gpu=axis == "device" and word != "cpu",
    )


def _require_runnable(
    option: str, obstacles: Sequence[Obstacle | None], if_no_test: str, names_gpu: bool = False
) -> None:
    """`obstacles` has an entry for each test that the option names. One of them must be None."""
    if None in obstacles:
        return
    reasons = "; ".join(dict.fromkeys(map(str, obstacles))) or if_no_test
    if names_gpu and any(obstacle and obstacle.is_missing_device for obstacle in obstacles):
        from pytest_dlbench.devices.driver import why_no_gpu

        reasons += f". The cause: {why_no_gpu()}. `dlbench doctor` says more"
    raise DlbenchError(f"{option} cannot run: {reasons}.")
