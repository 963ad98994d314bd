"""Runs a model against its cache by transformers' calling convention, as `generate` does.

Nothing of transformers is imported, so any module that follows the convention will do:

    output = model(tokens, attention_mask=, position_ids=, past_key_values=, use_cache=True)
    output.logits, output.past_key_values
"""

import copy
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn

from pytest_dlbench.adapter import Array
from pytest_dlbench.decoding import CACHE_KEYWORDS, MASK_KEYWORD, CacheSpec, Chunk, NotCausal
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.frameworks.torch import tensors, training

_LAST_LOGITS_KEYWORDS = ("logits_to_keep", "num_logits_to_keep")
# What transformers calls a table with a row for each position. Some have two spare rows.
_POSITION_TABLE = re.compile(r"wpe|pos(ition)?s?_?(emb|enc)|embed_positions")
_SPARE_POSITIONS = 2


@dataclass(frozen=True)
class _Convention:
    """How a model is called. `core` is the module inside any wrappers that takes the cache."""

    core: nn.Module
    keywords: tuple[str, ...]
    required: frozenset[str]

    @property
    def cache_keyword(self) -> str | None:
        return next((name for name in self.keywords if name in CACHE_KEYWORDS), None)


def decoder(model: Any) -> "CausalLm | None":
    convention = _convention_of(model) if isinstance(model, nn.Module) else None
    if convention is None:
        return None
    if getattr(getattr(convention.core, "config", None), "is_encoder_decoder", False):
        raise NotCausal("it has an encoder")
    return CausalLm(model, convention)


def _convention_of(module: nn.Module) -> _Convention | None:
    """Follows `**kwargs` into base classes and wrapped modules, as of peft and `torch.compile`."""
    named: list[inspect.Parameter] = []
    passes_on = True
    for owner in type(module).__mro__:
        if passes_on and owner is not nn.Module and inspect.isfunction(vars(owner).get("forward")):
            parameters = inspect.signature(vars(owner)["forward"]).parameters.values()
            passes_on = any(one.kind is one.VAR_KEYWORD for one in parameters)
            named += parameters
    required = frozenset(one.name for one in named if one.default is one.empty)
    own = _Convention(module, tuple(one.name for one in named), required)
    if passes_on and not (own.cache_keyword and MASK_KEYWORD in own.keywords):
        inner = next(filter(None, map(_convention_of, module.children())), None)
        if inner:
            return _Convention(inner.core, own.keywords + inner.keywords, required)
    return own if own.cache_keyword else None


@dataclass
class CausalLm:
    """A `KeywordDecoder`. With no `empty_cache`, the model makes its own on the first call."""

    model: nn.Module
    convention: _Convention
    keywords: Mapping[str, Any] = field(default_factory=dict)
    empty_cache: Any = None
    _callables: dict[tuple[str | None, bool], Callable[..., Any]] = field(default_factory=dict)

    def given(self, keywords: Mapping[str, Any], cache: Any) -> "CausalLm":
        if hasattr(cache, "get_seq_length") and cache.get_seq_length():
            raise DlbenchError(
                "The cache that was given already holds tokens. Prefill and decode fill it "
                "themselves, so give an empty one, or none."
            )
        _refuse_keywords_that_are_set(keywords)
        _refuse_learned_prompts(self.model)
        return CausalLm(self.model, self.convention, keywords, cache)

    @property
    def takes_mask(self) -> bool:
        return MASK_KEYWORD in self.convention.keywords

    @property
    def takes_positions(self) -> bool:
        return "position_ids" in self.convention.keywords

    @property
    def vocabulary(self) -> int | None:
        return self._setting("vocab_size")

    @property
    def cache_slots(self) -> int | None:
        return _fixed_size(self.empty_cache)

    @property
    def cache_rows(self) -> int | None:
        keys = (getattr(one, "keys", None) for one in getattr(self.empty_cache, "layers", ()))
        return next((len(one) for one in keys if isinstance(one, Tensor) and one.numel()), None)

    @property
    def most_positions(self) -> int | None:
        limits = [self._learned_positions(), self.cache_slots]
        return min(filter(None, limits), default=None)

    def logits(self, tokens: Tensor) -> Tensor:
        chunk = Chunk(np.zeros(tokens.shape), 0, np.zeros(len(tokens), np.int64))
        inputs = self._inputs(chunk, tensors.describe(tokens).device)
        needed: dict[str, Any] = {
            name: inputs[name] for name in inputs.keys() & self.convention.required
        }
        if self.convention.cache_keyword in self.convention.required:
            needed[self.convention.cache_keyword] = None
        keywords = {**self.keywords, **needed, **self._if_taken(use_cache=False)}
        for name in _LAST_LOGITS_KEYWORDS:
            keywords.pop(name, None)
        return _logits_in(self.model(tokens, **keywords))

    def new_cache(self, spec: CacheSpec) -> "CausalLmCache":
        return CausalLmCache(self, spec)

    def callable_for(self, spec: CacheSpec) -> Callable[..., Any]:
        key = spec.mode, spec.autocast
        if key not in self._callables:
            fn = training.autocast(self.model, spec.device) if spec.autocast else self.model
            self._callables[key] = training.compiled(fn, spec.mode or "eager", ())
        return self._callables[key]

    def arguments(self, chunk: Chunk, cache: Any, device: str) -> tuple[Tensor, dict[str, Any]]:
        """The tokens, and all keywords but the cache."""
        tokens = _integers(chunk.tokens, device)
        keywords = {**self.keywords, **self._inputs(chunk, device)}
        if not chunk.is_padded and MASK_KEYWORD not in self.convention.required:
            keywords.pop(MASK_KEYWORD, None)  # With none, attention takes its fastest path.
        keywords |= self._if_taken(use_cache=True)
        if self.keywords.keys().isdisjoint(_LAST_LOGITS_KEYWORDS):
            keywords |= self._if_taken(**dict.fromkeys(_LAST_LOGITS_KEYWORDS, 1))
        core: Any = self.convention.core
        if not hasattr(core, "prepare_inputs_for_generation"):
            return tokens, keywords
        # This is where a model has its quirks. A state-space model's steps take no mask.
        own_name = _own_cache_keyword(core)
        prepared = core.prepare_inputs_for_generation(
            tokens, **{own_name: cache}, **keywords, is_first_iteration=chunk.start == 0
        )
        tokens = prepared.pop("input_ids", tokens)
        left_out = (*CACHE_KEYWORDS, "is_first_iteration")
        kept = {name: value for name, value in prepared.items() if name not in left_out}
        return tokens, {**self.keywords, **kept}

    def _inputs(self, chunk: Chunk, device: str) -> dict[str, Tensor]:
        arrays = self._if_taken(
            attention_mask=chunk.mask(chunk.end),
            position_ids=chunk.positions,
            cache_position=np.arange(chunk.start, chunk.end),
        )
        return {name: _integers(array, device) for name, array in arrays.items()}

    def _if_taken(self, **keywords: Any) -> dict[str, Any]:
        return {name: value for name, value in keywords.items() if name in self.convention.keywords}

    def _setting(self, name: str) -> int | None:
        config: Any = getattr(self.convention.core, "config", None)
        if hasattr(config, "get_text_config"):
            config = config.get_text_config(decoder=True)
        value = getattr(config, name, None)
        return value if isinstance(value, int) else None

    def _learned_positions(self) -> int | None:
        """The config's limit binds only a model with a table. Rotary positions go on beyond it."""
        limit = self._setting("max_position_embeddings")
        core = self.convention.core
        for name, tensor in (*core.named_parameters(), *core.named_buffers()):
            is_table = tensor.ndim == 2 and _POSITION_TABLE.search(name)
            if limit and is_table and 0 <= len(tensor) - limit <= _SPARE_POSITIONS:
                return limit
        return None


class CausalLmCache:
    """Holds whatever object the model returns as its cache, and puts it back by copying it."""

    def __init__(self, decoder: CausalLm, spec: CacheSpec) -> None:
        self._decoder = decoder
        self._spec = spec
        self._keyword = str(decoder.convention.cache_keyword)
        # A cache may refer to these, and they are no part of it.
        modules = list(decoder.model.modules())
        configs = [vars(module)["config"] for module in modules if "config" in vars(module)]
        self._shared = {id(one): one for one in (*modules, *configs)}
        self._held = self._copy(decoder.empty_cache)

    def call_for(self, chunk: Chunk) -> Callable[[], Tensor]:
        fn = self._decoder.callable_for(self._spec)
        tokens, keywords = self._decoder.arguments(chunk, self._held, self._spec.device)
        name = self._keyword

        def call() -> Tensor:
            output = fn(tokens, **keywords, **{name: self._held})
            logits = _logits_in(output)
            self._held = _cache_in(output, self._held)
            return logits[:, -1]

        return call

    def checkpoint(self) -> Callable[[], None]:
        saved = self._copy(self._held)

        def put_back() -> None:
            self._held = None  # First, so that there are never three.
            self._held = self._copy(saved)

        return put_back

    def nbytes(self) -> int:
        """A tensor with no axes is a counter or a setting."""
        found = _tensors_in(self._held, set(self._shared))
        return sum(tensors.describe(tensor).nbytes for tensor in found if tensor.ndim)

    def _copy(self, cache: Any) -> Any:
        """Cropping would not do: a sliding window forgets, and a recurrent state is overwritten."""
        return copy.deepcopy(cache, dict(self._shared))


def _refuse_keywords_that_are_set(keywords: Mapping[str, Any]) -> None:
    if keywords.get("use_cache") not in (None, True):
        raise DlbenchError(
            "Prefill and decode need the cache that use_cache=False turns off. Leave that out of "
            "kwargs=, or time the phase forward."
        )
    for name in ("position_ids", "cache_position"):
        if keywords.get(name) is not None:
            raise DlbenchError(
                f"Prefill and decode set {name} themselves. Leave it out of kwargs=."
            )


def _refuse_learned_prompts(model: nn.Module) -> None:
    for module in model.modules():
        if getattr(getattr(module, "active_peft_config", None), "is_prompt_learning", False):
            raise DlbenchError(
                "Prefill and decode do not support peft's prompt or prefix tuning, whose forward "
                "adds its virtual tokens in every call and so cannot go on from a cache. Time its "
                "phase forward, or decode the base model with a prompt that is longer by as many."
            )


def _integers(array: Array, device: str) -> Tensor:
    return tensors.create(np.ascontiguousarray(array, np.int64), "int64", device)


def _own_cache_keyword(core: Any) -> str:
    parameters = inspect.signature(core.prepare_inputs_for_generation).parameters
    names = [*parameters, *inspect.signature(core.forward).parameters]
    return next((name for name in names if name in CACHE_KEYWORDS), CACHE_KEYWORDS[0])


def _fixed_size(cache: Any) -> int | None:
    """The slots of a static cache. A sliding window takes any number of tokens."""
    layers = [one for one in getattr(cache, "layers", ()) if not getattr(one, "is_sliding", False)]
    return min(filter(None, (getattr(one, "max_cache_len", None) for one in layers)), default=None)


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _logits_in(output: Any) -> Tensor:
    logits = _field(output, "logits")
    if logits is None:
        logits = output[0] if isinstance(output, tuple) else output
    if not isinstance(logits, Tensor) or logits.ndim != 3:
        raise NotCausal("it returns no logits of shape (batch, tokens, vocabulary)")
    return logits


def _cache_in(output: Any, given: Any) -> Any:
    """One that was given may have been filled in place."""
    for name in CACHE_KEYWORDS:
        if (cache := _field(output, name)) is not None:
            return cache
    if isinstance(output, tuple) and len(output) > 1 and output[1] is not None:
        return output[1]
    if given is None:
        raise NotCausal("it returns no cache, even with use_cache=True")
    return given


def _tensors_in(value: Any, seen: set[int]) -> Iterator[Tensor]:
    if id(value) in seen or isinstance(value, type):
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield value
        return
    parts = list(getattr(value, "__dict__", {}).values())
    if isinstance(value, Mapping):
        parts += value.values()
    elif isinstance(value, list | tuple):
        parts += value
    for part in parts:
        yield from _tensors_in(part, seen)
