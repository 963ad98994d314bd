"""The fixtures. `pytest --fixtures` shows the first paragraph of each docstring."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import pytest

from pytest_dlbench.plugin import options
from pytest_dlbench.settings import storage_dtype

if TYPE_CHECKING:
    from pytest_dlbench.adapter import Adapter
    from pytest_dlbench.benchmark.models import Model
    from pytest_dlbench.benchmark.ranks.world import Ranks
    from pytest_dlbench.datasets import Data
    from pytest_dlbench.plugin.dlbench_fixture import Dlbench

T = TypeVar("T")


class NameWithNative(str):
    """dlbench's name for a device or a precision, with the framework's own object as `native`."""

    _find_native: Callable[[], Any]

    @classmethod
    def of(cls, name: str, find_native: Callable[[], Any]) -> NameWithNative:
        instance = cls(name)
        instance._find_native = find_native
        return instance

    @property
    def native(self) -> Any:
        # It is looked up late, since JAX fixes its thread count once it is asked for a device.
        return self._find_native()


class SuiteSize(str):
    """The size of the run's benchmarks: "quick" or "full"."""

    def pick(self, quick: T, full: T) -> T:
        """Return the argument that is named as this size is."""
        return quick if self == "quick" else full


def _parameter(request: pytest.FixtureRequest) -> Any:
    """The value that the matrix gave to this fixture."""
    if not hasattr(request, "param"):
        pytest.fail(
            "dlbench's fixtures make one test for each combination, so they have to be arguments "
            "of a pytest-style test or of its fixtures. getfixturevalue() comes too late.",
            pytrace=False,
        )
    return request.param


def _adapter(framework: str) -> Adapter:
    from pytest_dlbench import frameworks

    return frameworks.load(framework)


# A fixture may ask for another that it does not read. That makes a test vary over both.


@pytest.fixture
def dl_framework(request: pytest.FixtureRequest) -> str:
    """The framework's name, such as "torch" or "tensorflow"."""
    return str(_parameter(request))


@pytest.fixture
def dl_device(request: pytest.FixtureRequest, dl_framework: str) -> NameWithNative:
    """The device, such as "cpu" or "cuda0". `.native` is the framework's name for it."""
    device = str(_parameter(request))
    return NameWithNative.of(device, lambda: _adapter(dl_framework).native_device(device))


@pytest.fixture
def dl_precision(
    request: pytest.FixtureRequest, dl_framework: str, dl_device: str
) -> NameWithNative:
    """The precision, such as "fp32" or "autocast". `.native` is the dtype that tensors have."""
    precision = str(_parameter(request))
    dtype = storage_dtype(precision)
    return NameWithNative.of(precision, lambda: _adapter(dl_framework).native_dtype(dtype))


@pytest.fixture
def dl_phase(request: pytest.FixtureRequest, dl_framework: str) -> str:
    """The phase that is timed: "forward", "backward", "train", "prefill" or "decode"."""
    return str(_parameter(request))


@pytest.fixture
def dl_mode(request: pytest.FixtureRequest, dl_framework: str) -> str | None:
    """How the code is compiled, such as "xla". None unless the marker has `modes=`."""
    return getattr(request, "param", None)


@pytest.fixture
def dl_model(request: pytest.FixtureRequest, dl_framework: str, dl_size: SuiteSize) -> Model:
    """Each model of the zoo, or those that `--dl-model` names, to be given to `dlbench`.
    `.with_batch(n)` resizes it, and `.build()` returns the framework's own module.
    """
    model: Model = _parameter(request)
    return replace(model, framework=dl_framework, quick=dl_size == "quick")


@pytest.fixture
def dl_data(request: pytest.FixtureRequest, dl_framework: str) -> Data:
    """A data set for `dlbench.fit`: each that `--dl-data` names, or else the marker's `data=`."""
    data: Data = _parameter(request)
    return data


@pytest.fixture
def dl_size(request: pytest.FixtureRequest, dl_device: str) -> SuiteSize:
    """The size that `--dl-size` sets. By default it is "quick" on a CPU and "full" on a GPU.
    `.pick(quick, full)` chooses between two values.
    """
    default = "quick" if dl_device == "cpu" else "full"
    return SuiteSize(request.config.getoption("dl_size") or default)


@pytest.fixture
def dl_threads(request: pytest.FixtureRequest) -> int | None:
    """The thread count from `--dl-threads` or the marker, or None for the framework's own."""
    return getattr(request, "param", None) or options.single_thread_count(request.config)


@pytest.fixture
def dl_ranks(request: pytest.FixtureRequest, dl_device: str) -> Ranks | None:
    """This process's `.rank`, `.size`, `.device` and `.communicator`.
    None unless the marker has `ranks=`.
    """
    if getattr(request, "param", None) is None:
        return None
    from pytest_dlbench.benchmark.ranks.world import Ranks
    from pytest_dlbench.errors import CannotRun
    from pytest_dlbench.plugin.items import VARIANT
    from pytest_dlbench.plugin.worker.task import WORLD

    layout = request.node.stash[VARIANT].rank_layout
    try:
        return Ranks.join(request.config.stash[WORLD], layout.framework, layout.devices)
    except CannotRun as reason:
        pytest.skip(f"dlbench: {reason}")


@pytest.fixture
def dlbench(
    request: pytest.FixtureRequest,
    benchmark: Any,
    dl_precision: str,
    dl_phase: str,
    dl_mode: str | None,
    dl_threads: int | None,
    dl_ranks: Ranks | None,
) -> Dlbench:
    """`dlbench(fn, *args, reference=None, ...)` checks `fn`, then times it.
    Its methods `fit`, `optimizer`, `transfer`, `collective` and `scheme` time other things.
    The test runs once for each combination that its `dlbench` marker declares.
    """
    from pytest_dlbench.plugin.dlbench_fixture import Dlbench

    return Dlbench(request, benchmark, dl_threads, dl_ranks)
