"""What a framework provides so that a causal language model can be run against its cache.

The core first loads the model's variables in the dtype to run in, puts it in evaluation mode and
turns gradients off, as for a forward pass. It then does this:

    cache = adapter.decoder(model).new_cache(CacheSpec(batch, depth + 1, "fp32", "cpu"))
    cache.call_for(prompt)()            # Prefill.
    put_back = cache.checkpoint()
    step = cache.call_for(next_tokens)
    step(); put_back(); step(); ...     # Decode. Only `step` is on the clock.

What the calls return is compared with the model's ordinary forward pass on each row alone.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from pytest_dlbench.adapter import Adapter, Array, Tensor
from pytest_dlbench.errors import DlbenchError

# In a test's `kwargs`, these have the meanings that transformers gives them.
TOKENS_KEYWORD = "input_ids"
MASK_KEYWORD = "attention_mask"
CACHE_KEYWORDS = ("past_key_values", "cache", "cache_params", "state")


class NotCausal(DlbenchError):
    """A model that cannot be decoded. `reason` is a clause, such as "it returns no cache"."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"Prefill and decode need a causal language model, and {reason}.")
        self.reason = reason


@dataclass(frozen=True)
class CacheSpec:
    """A cache to make, and how the model is to be run against it.

    Attributes:
        capacity: The most slots of a row that will be filled. A fixed-size cache has that many.
        dtype: That of the model's weights, which may be "fp64".
        mode: One of the adapter's `modes`, to compile the calls in. With None nothing is compiled,
            and a call goes through the model's own parts, so that `Modules.watched` sees them.
            Where they return (batch, tokens, ...), a failure can name the layer.
        autocast: Whether to run in mixed precision, as `SupportsTraining.autocast` does.
    """

    batch: int
    capacity: int
    dtype: str
    device: str
    mode: str | None = None
    autocast: bool = False


@dataclass(frozen=True)
class Chunk:
    """Tokens for the next slots of a cache: a prompt if it is empty, or else one for each row.

    A token attends to the slots up to its own, less those that hold padding. Padding is on the
    left, and never fills a row. What is computed for it is ignored, but must be finite.

    Attributes:
        tokens: Integers of shape (batch, count).
        start: The slot of the first of them, which is the same in every row.
        padding: For each row, how many of its first slots hold padding.
    """

    tokens: Array
    start: int
    padding: Array

    @property
    def end(self) -> int:
        """The number of slots that are filled afterwards."""
        return self.start + int(self.tokens.shape[1])

    @property
    def is_padded(self) -> bool:
        return bool(self.padding.any())

    @property
    def positions(self) -> Array:
        """Each token's place in its own row, as (batch, count). Padding gets 0."""
        return np.maximum(np.arange(self.start, self.end) - self.padding[:, None], 0)

    def mask(self, slots: int) -> Array:
        """Booleans of shape (batch, slots): the slots that hold a real token afterwards."""
        index = np.arange(slots)
        return np.asarray((index >= self.padding[:, None]) & (index < self.end))


class Cache(Protocol):
    """What a model remembers of a batch's earlier tokens. It starts empty.

    Where tensors are immutable or donated, it holds the latest ones.
    """

    def call_for(self, chunk: Chunk) -> Callable[[], Tensor]:
        """Put the chunk on the device, and return the call that is timed.

        The call runs the model on the chunk, adds the chunk to this cache, and returns the logits
        of each row's last token as (batch, vocabulary). It is repeated after the cache has been
        put back. Chunks that differ only in their values or their `start` should share what is
        compiled, and so should the caches of one `Decoder` that have equal specs.
        """

    def checkpoint(self) -> Callable[[], None]:
        """Return what puts this cache back as it is now, any number of times, off the clock.

        A fixed-size cache of keys and values has nothing to do, as later chunks overwrite or
        mask the later slots.
        """

    def nbytes(self) -> int:
        """The bytes of all the tensors that it holds now."""


class Decoder(Protocol):
    """A causal language model. It reads the model's variables as they are at each call."""

    @property
    def vocabulary(self) -> int | None:
        """Tokens are below this, if the model states it."""

    @property
    def most_positions(self) -> int | None:
        """The longest sequence that it can take, or None if it has no such limit."""

    def logits(self, tokens: Tensor) -> Tensor:
        """The ordinary forward pass, with no cache or padding: (batch, length, vocabulary)."""

    def new_cache(self, spec: CacheSpec) -> Cache: ...


@runtime_checkable
class KeywordDecoder(Decoder, Protocol):
    """A user's model, which is told of padding and all else through its keywords, if at all."""

    @property
    def takes_mask(self) -> bool: ...

    @property
    def takes_positions(self) -> bool: ...

    @property
    def cache_slots(self) -> int | None:
        """Those of a given cache of a fixed size. They also limit `most_positions`."""

    @property
    def cache_rows(self) -> int | None:
        """The batch of a given cache that is already allocated for one."""

    def given(self, keywords: Mapping[str, Any], cache: Any) -> "KeywordDecoder":
        """With these keywords in every call, and copies of this empty cache unless it is None."""


class SupportsDecoding(Adapter, Protocol):
    """Runs causal language models against a cache, for the phases prefill and decode."""

    def decoder(self, model: Any) -> Decoder | None:
        """None unless it knows how to give this model a cache. `NotCausal` may say why not.

        `model` is what a test handed over, or the `fn` that `SupportsZoo.build` made of it.
        """
