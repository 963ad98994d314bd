"""The fixtures."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import pytest

from pytest_dlbench.plugin import options

if TYPE_CHECKING:
    from pytest_dlbench.benchmark.models import Model
    from pytest_dlbench.benchmark.ranks.world import Ranks
    from pytest_dlbench.datasets import Data
    from pytest_dlbench.plugin.bench import Bench

T = TypeVar("T")


class Word(str):
    """A word of the test id. `native` is the framework's own object for it."""

    _find: Callable[[], Any]

    @classmethod
    def of(cls, word: str, find: Callable[[], Any]) -> Word:
        made = cls(word)
        made._find = find
        return made

    @property
    def native(self) -> Any:
        # Only when asked, since JAX fixes its thread count as soon as it is asked for a device.
        return self._find()


class Size(str):
    def pick(self, quick: T, full: T) -> T:
        return quick if self == "quick" else full


def _word(request: pytest.FixtureRequest) -> str:
    if not hasattr(request, "param"):
        pytest.fail(
            "dlbench's fixtures make one test for each combination, so they have to be arguments "
            "of a pytest-style test or of its fixtures. getfixturevalue() comes too late.",
            pytrace=False,
        )
    return str(request.param)


def _adapter(framework: str) -> Any:
    from pytest_dlbench import frameworks

    return frameworks.load(framework)


@pytest.fixture
def dl_framework(request: pytest.FixtureRequest) -> str:
    """The framework's name, such as "torch" or "tensorflow"."""
    return _word(request)


@pytest.fixture
def dl_device(request: pytest.FixtureRequest, dl_framework: str) -> Word:
    """The device, such as "cpu" or "cuda0". `.native` is the framework's name for it."""
    return Word.of(_word(request), lambda: _adapter(dl_framework).native_device(_word(request)))


@pytest.fixture
def dl_precision(request: pytest.FixtureRequest, dl_framework: str, dl_device: str) -> Word:
    """The precision, such as "fp32" or "autocast". `.native` is the dtype that tensors have."""
    dtype = _word(request).replace("tf32", "fp32").replace("autocast", "fp32")
    return Word.of(_word(request), lambda: _adapter(dl_framework).native_dtype(dtype))


@pytest.fixture
def dl_phase(request: pytest.FixtureRequest, dl_framework: str) -> str:
    """The phase: "forward", "backward" or "train"."""
    return _word(request)


@pytest.fixture
def dl_mode(request: pytest.FixtureRequest, dl_framework: str) -> str | None:
    """How the code is compiled, such as "xla". None unless the marker has `modes=`."""
    return getattr(request, "param", None)


@pytest.fixture
def dl_model(request: pytest.FixtureRequest, dl_framework: str, dl_size: Size) -> Model:
    """A model for `dlbench`. `.with_batch(n)` resizes it, and `.build()` gives the native one."""
    _word(request)
    model: Model = replace(request.param, framework=dl_framework, quick=dl_size == "quick")
    return model


@pytest.fixture
def dl_data(request: pytest.FixtureRequest, dl_framework: str) -> Data:
    """A data set for `dlbench.fit`: each that `--dl-data` names, or else the marker's `data=`."""
    _word(request)
    data: Data = request.param
    return data


@pytest.fixture
def dl_size(request: pytest.FixtureRequest, dl_device: str) -> Size:
    """The size, "quick" or "full". `.pick(quick, full)` chooses between two values."""
    return Size(request.config.getoption("dl_size") or ("quick" if dl_device == "cpu" else "full"))


@pytest.fixture
def dl_threads(request: pytest.FixtureRequest) -> int | None:
    """The thread count that was asked for, or None for the framework's own."""
    return getattr(request, "param", None) or options.single_thread_count(request.config)


@pytest.fixture
def dl_ranks(request: pytest.FixtureRequest, dl_device: str) -> Ranks | None:
    """With `ranks=`: this process's `.rank`, `.size`, `.device` and `.communicator`."""
    if getattr(request, "param", None) is None:
        return None
    from pytest_dlbench.benchmark.ranks.world import Ranks
    from pytest_dlbench.errors import CannotRun
    from pytest_dlbench.plugin.items import VARIANT
    from pytest_dlbench.plugin.worker.task import WORLD

    rank_layout = request.node.stash[VARIANT].rank_layout
    try:
        return Ranks.join(request.config.stash[WORLD], rank_layout.framework, rank_layout.devices)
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
) -> Bench:
    """`dlbench(fn, *args, reference=None, ...)` checks `fn`, then times it."""
    from pytest_dlbench.plugin.bench import Bench

    return Bench(request, benchmark, dl_threads, dl_ranks)
