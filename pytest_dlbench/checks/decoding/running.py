"""Runs a language model: as it is timed, or eagerly and part by part."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pytest_dlbench.adapter import Array, Part, PartHook, SupportsTraining, Tensor, require
from pytest_dlbench.checks.call_errors import explaining
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.decoding.prompts import Prompts, declared_sizes, nearest
from pytest_dlbench.checks.request import Request, Values
from pytest_dlbench.decoding import CacheSpec, Chunk, Decoder, KeywordDecoder
from pytest_dlbench.dims import Size
from pytest_dlbench.settings import DECODING_PHASES


@dataclass(frozen=True)
class LanguageModel:
    """A model at one precision. `mode` is what its timed calls are compiled with."""

    case: Case
    decoder: Decoder
    mode: str | None
    dtype: str
    autocast: bool

    @classmethod
    def as_timed(cls, case: Case, decoder: Decoder, mode: str | None) -> "LanguageModel":
        return cls(case, decoder, mode, case.cell.dtype, case.cell.precision == "autocast")

    @property
    def in_fp32(self) -> "LanguageModel":
        return replace(self, dtype="fp32", autocast=False)

    @property
    def takes_mask(self) -> bool:
        return self.decoder.takes_mask if isinstance(self.decoder, KeywordDecoder) else True

    @property
    def batch(self) -> Size:
        """As the test declares it, unless it gives a cache that fixes it."""
        rows = self.decoder.cache_rows if isinstance(self.decoder, KeywordDecoder) else None
        return rows or declared_sizes(self.case)[0]

    @property
    def fewest_rows(self) -> int:
        return nearest(self.batch, 1)

    def load(self, other_values: Values | None = None) -> None:
        """Give it the timed weights in its dtype, but for `other_values`, and evaluation mode."""
        case = self.case
        model = replace(case.kernel, dtype=self.dtype, mixed=self.autocast, mode=None)
        request = Request(case.timed, self.dtype, training=False, record=False)
        model.load({**case.variable_values(case.timed), **(other_values or {})}, request)

    @contextmanager
    def calling(self) -> Iterator[None]:
        with explaining(self.case, "forward"), self.case.adapter.no_gradients():
            yield

    @contextmanager
    def eagerly(self, hook: PartHook | None = None) -> Iterator[None]:
        """In here nothing is compiled across parts, even if the user has compiled the model."""
        with self.calling(), self.case.adapter.compiling_quickly(), ExitStack() as stack:
            for modules in self.case.kernel.modules:
                stack.enter_context(modules.watched(hook or _unwatched, self.dtype))
            yield

    def forward(self, sequence: Array) -> Tensor:
        """The ordinary forward pass on one sequence, which fills each of `fewest_rows`."""
        tokens = np.tile(sequence, (self.fewest_rows, 1))
        adapter, device = self.case.adapter, self.case.cell.device
        fn: Callable[..., Tensor] = self.decoder.logits
        if self.autocast:
            fn = require(adapter, SupportsTraining).autocast(fn, device)
        return fn(adapter.tensor(tokens, "int64", device))

    def eager_run(self, prompts: Prompts) -> "CachedRun":
        """For use in `eagerly`."""
        return CachedRun(replace(self, mode=None), prompts)

    def eager_logits(self, prompts: Prompts) -> Array:
        with self.eagerly():
            return self.eager_run(prompts).logits(prompts)


@dataclass(frozen=True)
class StagedCall:
    """A phase's call, and what has to come before each one."""

    call: Callable[[], Tensor]
    put_back: Callable[[], None]


class CachedRun:
    """One cache, through which prompts of one shape are run again and again."""

    def __init__(self, model: LanguageModel, like: Prompts) -> None:
        device = model.case.cell.device
        spec = CacheSpec(like.batch, like.slots, model.dtype, device, model.mode, model.autocast)
        self._model = model
        with model.calling():
            self.cache = model.decoder.new_cache(spec)
            self.empty = self.cache.checkpoint()

    def logits(self, prompts: Prompts) -> Array:
        """After the prompt and after each step, as (1 + steps, batch, vocabulary)."""
        self.empty()
        return np.stack(self.logits_after(prompts.chunks))

    def logits_after(self, chunks: Sequence[Chunk]) -> list[Array]:
        """After each of these, which follow what the cache holds."""
        to_numpy = self._model.case.adapter.to_numpy
        with self._model.calling():
            return [to_numpy(self.cache.call_for(chunk)()) for chunk in chunks]

    def prepared(self, prompts: Prompts, phase: str) -> Callable[[], None]:
        """Bring the cache to where the phase starts. Returns what brings it back there."""
        with self._model.calling():
            self.empty()
            if phase == "prefill":
                return self.empty
            self.cache.call_for(prompts.chunks[0])()
            return self.cache.checkpoint()

    def call_for(self, prompts: Prompts, phase: str) -> Callable[[], Tensor]:
        """The phase's call. The cache has to be where that starts."""
        return self.cache.call_for(prompts.chunks[DECODING_PHASES.index(phase)])


def _unwatched(part: Part, entering: bool, held: Any) -> Any:
    return held
