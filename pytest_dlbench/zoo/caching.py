"""The zoo's decoders against a fixed-size cache of keys and values, in any framework.

A call runs the model's own forward pass, whose layers take one input each. The few that depend on
a token's place ask `CURRENT` whether a cached call is under way.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pytest_dlbench.adapter import Adapter, Array, Shape, Tensor
from pytest_dlbench.decoding import CacheSpec, Chunk
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.zoo import operators
from pytest_dlbench.zoo.experts import Experts
from pytest_dlbench.zoo.layer import Layer
from pytest_dlbench.zoo.networks import Network
from pytest_dlbench.zoo.sequences import Heads, Positions

# Each of these computes a token's output from that token's input alone.
_TOKEN_BY_TOKEN = (
    Experts,
    operators.Dense,
    operators.Embedding,
    operators.Gelu,
    operators.LayerNorm,
    operators.Relu,
    operators.RmsNorm,
    operators.Sigmoid,
    operators.Softmax,
    operators.SwiGlu,
)


@dataclass(frozen=True)
class CacheLayout:
    """What a decoder's cache has to hold. A built decoder has it as its `cache_layout`.

    `attention` has each attention layer and the size of its heads, in the order in which they run.
    """

    vocabulary: int
    most_positions: int | None
    attention: tuple[tuple[Heads, int], ...]


def cache_layout(network: Network) -> CacheLayout | None:
    """None unless it takes tokens, and causal attention is all that passes between them."""
    if network.vocabulary is None:
        return None
    attention = []
    lengths = []
    for layer, shape in network.layers((1, 1)):
        if isinstance(layer, Heads) and layer.causal:
            attention.append((layer, layer.depth(shape[-1])))
        elif isinstance(layer, Positions):
            lengths.append(layer.length)
        elif not _is_token_by_token(layer):
            return None
    if not attention:
        return None
    return CacheLayout(network.vocabulary, min(lengths, default=None), tuple(attention))


def _is_token_by_token(layer: Layer) -> bool:
    return isinstance(layer, _TOKEN_BY_TOKEN) and not layer.takes_images


class ChunkTensors(NamedTuple):
    """A chunk on the device.

    Attributes:
        slots: The slot of each of a row's tokens.
        visible: Booleans of (batch, tokens, keys). The keys are a prompt's own, or else the whole
            cache. A prompt with no padding has None, since it is plainly causal.
        rope: By base and depth, the rows of `Heads.rope_tables` as (batch, tokens, depth).
    """

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    visible: Tensor | None
    rope: Mapping[tuple[float, int], Sequence[Tensor]]


class CachedCall:
    """One call of a model against a cache.

    `buffers` has the keys and the values of each attention layer, as (batch, heads, slots, depth).
    """

    def __init__(self, chunk: ChunkTensors, is_prompt: bool, buffers: Sequence[Any]) -> None:
        self.chunk = chunk
        self.is_prompt = is_prompt
        self.buffers = list(buffers)
        self._layers_run = 0

    def next_layer(self) -> int:
        """The index in `buffers` of the attention layer that is running. Each asks once."""
        self._layers_run += 1
        return self._layers_run - 1


class _Current:
    """Holds the cached call that is under way. torch cannot compile a `ContextVar`."""

    call: CachedCall | None = None

    @contextmanager
    def running(self, call: CachedCall) -> Iterator[None]:
        before, self.call = self.call, call
        try:
            yield
        finally:
            self.call = before


CURRENT = _Current()

# Takes the arguments of a `CachedCall`. Returns the last token's logits, and the latest buffers.
Runner = Callable[[ChunkTensors, bool, Sequence[Any]], tuple[Tensor, Sequence[Any]]]


class ZooDecoder:
    """The `Decoder` of a model that was built from the zoo.

    Args:
        make_runner: Given the model and a spec, the framework's way to make a cached call.
        make_buffer: Given a tensor of zeros, what the framework keeps keys or values in.
    """

    def __init__(
        self,
        adapter: Adapter,
        model: Any,
        make_runner: Callable[[Any, CacheSpec], Runner],
        make_buffer: Callable[[Tensor], Any] = lambda zeros: zeros,
    ) -> None:
        self._adapter = adapter
        self._model = model
        self._layout: CacheLayout = model.cache_layout
        self._make_runner = make_runner
        self._make_buffer = make_buffer
        self._runners: dict[CacheSpec, Runner] = {}
        self.vocabulary = self._layout.vocabulary
        self.most_positions = self._layout.most_positions

    def logits(self, tokens: Tensor) -> Tensor:
        return self._model(tokens)

    def new_cache(self, spec: CacheSpec) -> "FixedCache":
        if spec not in self._runners:
            self._runners[spec] = self._make_runner(self._model, spec)
        dtype = "bf16" if spec.autocast else spec.dtype

        def zeros(shape: Shape) -> Any:
            array = np.zeros(shape, np.float32)
            return self._make_buffer(self._adapter.tensor(array, dtype, spec.device))

        shapes = [
            (spec.batch, layer.kv_heads, spec.capacity, depth)
            for layer, depth in self._layout.attention
        ]
        buffers = [(zeros(shape), zeros(shape)) for shape in shapes]
        return FixedCache(self._adapter, self._layout, spec, self._runners[spec], buffers)


def is_decoder(model: Any) -> bool:
    return isinstance(getattr(model, "cache_layout", None), CacheLayout)


class FixedCache:
    """The `Cache` of a `ZooDecoder`. All of its slots exist from the start."""

    def __init__(
        self,
        adapter: Adapter,
        layout: CacheLayout,
        spec: CacheSpec,
        run: Runner,
        buffers: Sequence[Any],
    ) -> None:
        self._adapter = adapter
        self._layout = layout
        self._spec = spec
        self._run = run
        self._buffers = buffers

    def call_for(self, chunk: Chunk) -> Callable[[], Tensor]:
        self._require_room(chunk)
        tensors = self._on_device(chunk)
        is_prompt = chunk.start == 0

        def call() -> Tensor:
            logits, self._buffers = self._run(tensors, is_prompt, self._buffers)
            return logits

        return call

    def checkpoint(self) -> Callable[[], None]:
        return lambda: None

    def nbytes(self) -> int:
        return sum(self._adapter.describe(held).nbytes for pair in self._buffers for held in pair)

    def _require_room(self, chunk: Chunk) -> None:
        """A compiler would clamp an index that is too large, and compute something else."""
        most = self._layout.most_positions
        if chunk.end > self._spec.capacity:
            raise DlbenchError(
                f"A cache of {self._spec.capacity} slots cannot hold {chunk.end} tokens."
            )
        if most is not None and chunk.positions.max() >= most:
            raise DlbenchError(f"The model has {most} positions. Use a shorter prompt.")

    def _on_device(self, chunk: Chunk) -> ChunkTensors:
        def tensor(array: Array, dtype: str) -> Tensor:
            return self._adapter.tensor(array, dtype, self._spec.device)

        positions = chunk.positions
        wide = "fp64" if self._spec.dtype == "fp64" else "fp32"
        rope = {
            (layer.rope_base, depth): [
                tensor(table[positions], wide) for table in layer.rope_tables(chunk.end, depth)
            ]
            for layer, depth in set(self._layout.attention)
            if layer.rope_base
        }
        visible = _visible(chunk, self._spec.capacity)
        return ChunkTensors(
            tokens=tensor(chunk.tokens, "int64"),
            positions=tensor(positions, "int64"),
            slots=tensor(np.arange(chunk.start, chunk.end), "int64"),
            visible=None if visible is None else tensor(visible, "bool"),
            rope=rope,
        )


def _visible(chunk: Chunk, capacity: int) -> Array | None:
    if chunk.start == 0 and not chunk.is_padded:
        return None
    keys = np.arange(chunk.end if chunk.start == 0 else capacity)
    own = np.arange(chunk.start, chunk.end)[:, None]
    # Padding sees itself, so that its softmax has something to sum.
    return np.asarray((chunk.mask(len(keys))[:, None] & (keys <= own)) | (keys == own))
