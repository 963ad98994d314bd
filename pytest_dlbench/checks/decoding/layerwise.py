"""Cached decoding beside the full forward pass, in every layer and at every token.

The full pass runs on each sequence alone, and records what enters and leaves each part. The cached
calls then run on a padded batch of those sequences. At each boundary their values are compared
with the record, and they go on from the record. So no rounding travels further than the next
boundary, and a router is not led to other experts by the layers before it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pytest_dlbench.adapter import FLOATS, Adapter, Array, Part, Shape, Tensor
from pytest_dlbench.checks.arguments import tree
from pytest_dlbench.checks.decoding.prompts import Prompts
from pytest_dlbench.checks.decoding.running import LanguageModel
from pytest_dlbench.checks.faults import Discard
from pytest_dlbench.decoding import Chunk

# Rows take turns among this many sequences, which is enough for neighbours to differ on both sides.
_MOST_SEQUENCES = 3
# No further sequence is recorded once the records have this many elements, half a gigabyte.
_MOST_RECORDED = 2**27
# An element this large stands for minus infinity, as in the logits of tokens that are forbidden.
_MASKED = 6e4
# A token's vector may be tiny by chance, so its scale is at least this share of the median token's.
_LEAST_SCALE = 0.25


@dataclass(frozen=True)
class Site:
    """Where one tensor enters or leaves a part. With no `part`, it is the logits that are returned.

    Attributes:
        parent: The part that called `part`.
        path: Where the tensor is among the arguments or results.
        visit: Counts the calls of a part that is used several times.
    """

    part: Part | None = None
    parent: Part | None = None
    entering: bool = False
    path: str = ""
    visit: int = 0

    @property
    def computed_by(self) -> Part | None:
        return self.parent if self.entering else self.part

    @property
    def description(self) -> str:
        if self.part is None:
            return "the vector of logits"
        return f"what it passes to {self.part.name}" if self.entering else "its output"


@dataclass(frozen=True)
class Mismatch:
    """The tokens at which one call differs from the full pass at one site, and the first of them.

    Attributes:
        start: The call's first slot, which is 0 for the prompt.
        outside: Whether each token is beyond the limit, as (batch, tokens).
        token: The first one's position in its row, not counting padding.
    """

    site: Site
    start: int
    outside: Array
    row: int
    token: int
    error: float
    got: Array
    expected: Array


def token_errors(got: Array, expected: Array) -> Array:
    """The relative L2 error of each token's vector. The first two axes tell tokens apart."""
    got, expected = (array.reshape(*array.shape[:2], -1) for array in (got, expected))
    difference = got - expected
    sizes = _norms(expected)
    if not sizes.max() < _MASKED:
        is_masked = ~(np.abs(expected) < _MASKED)
        difference[is_masked & (got == expected)] = 0
        sizes = _norms(np.where(is_masked, 0, expected))
    least = max(_LEAST_SCALE * float(np.median(sizes)), float(np.finfo(np.float32).tiny))
    return np.nan_to_num(_norms(difference) / np.maximum(sizes, least), nan=np.inf, posinf=np.inf)


def _norms(array: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("ijk,ijk->ij", array, array, dtype=np.float64)))


class _SiteHook:
    """A `PartHook` that puts each floating-point tensor with three axes or more through `visit`."""

    def __init__(self, adapter: Adapter, visit: Callable[[Site, Tensor], Tensor]) -> None:
        self._adapter = adapter
        self._visit = visit
        self._callers: list[Part | None] = [None]
        self._visits: Counter[Part] = Counter()

    def __call__(self, part: Part, entering: bool, held: Any) -> Any:
        if entering:
            self._visits[part] += 1
        else:
            self._callers.pop()
        site = Site(part, self._callers[-1], entering, visit=self._visits[part])
        if entering:
            self._callers.append(part)

        def change(path: str, leaf: Any) -> Any:
            if not self._adapter.is_tensor(leaf) or len(leaf.shape) < 3:
                return leaf
            if self._adapter.describe(leaf).dtype not in FLOATS:
                return leaf
            return self._visit(replace(site, path=path), leaf)

        return tree.replace_around_part(held, entering, change)


class LayerwiseComparison:
    """Compares on these tokens, or on those of the first rows. The model has to be loaded.

    Args:
        left_alone: The sites at which the cached calls go on from their own values.

    Attributes:
        mismatches: In the order in which they arose.
        total_errors: The sum over each site's tokens, where it is not zero.
        worst_error: The largest error that was within `limit`.
    """

    def __init__(
        self, model: LanguageModel, drawn: Prompts, limit: float, left_alone: Collection[Site] = ()
    ) -> None:
        self._model = model
        self._adapter = model.case.adapter
        self._limit = limit
        self._left_alone = left_alone
        self._records: list[dict[Site, Array]] = []
        self.mismatches: list[Mismatch] = []
        self.total_errors: dict[Site, float] = defaultdict(float)
        self.worst_error = 0.0
        prompts = self._record_sequences(drawn)
        with model.eagerly():
            cache = model.eager_run(prompts).cache
        for chunk in prompts.chunks:
            with model.eagerly(_SiteHook(self._adapter, partial(self._compare, chunk))):
                logits = cache.call_for(chunk)()
            self._compare_logits(chunk, self._adapter.to_numpy(logits))
        self._records.clear()

    def _record_sequences(self, drawn: Prompts) -> Prompts:
        """Returns the batch in which each row, after its padding, begins one of the sequences."""
        elements = 0
        for sequence in drawn.tokens[:_MOST_SEQUENCES]:
            self._records.append(self._record(sequence))
            elements += sum({id(a): a.size for a in self._records[-1].values()}.values())
            if elements > _MOST_RECORDED:
                break
        tokens = drawn.tokens.copy()
        for row, padding in enumerate(drawn.padding):
            tokens[row, padding:] = drawn.tokens[row % len(self._records), : drawn.slots - padding]
        return replace(drawn, tokens=tokens)

    def _record(self, sequence: Array) -> dict[Site, Array]:
        record: dict[Site, Array] = {}
        previous = np.empty(0)
        rows = self._model.fewest_rows

        def note(site: Site, tensor: Tensor) -> Tensor:
            nonlocal previous
            if tuple(tensor.shape[:2]) == (rows, len(sequence)):
                array = self._adapter.to_numpy(tensor)[0]
                # What leaves one layer mostly enters the next as it is, and one copy serves both.
                if not np.array_equal(array, previous):
                    previous = array.copy() if rows > 1 else array
                record[site] = previous
            return tensor

        with self._model.eagerly(_SiteHook(self._adapter, note)):
            note(Site(), self._model.forward(sequence))
        if Site() not in record:
            raise Discard("its full forward pass does not give logits for each token")
        if np.isnan(record[Site()]).any():
            raise Discard(f"its full forward pass gives NaN in {self._model.dtype}")
        return record

    def _expected(self, site: Site, chunk: Chunk, shape: Shape) -> Array | None:
        """None unless the tensor has a vector for each of the chunk's tokens, or for its last."""
        batch, count = chunk.tokens.shape
        if shape[0] != batch or shape[1] not in (1, count):
            return None
        records = [record.get(site) for record in self._records]
        found = [array for array in records if array is not None and array.shape[1:] == shape[2:]]
        if len(found) < len(records):
            return None
        positions = chunk.positions[:, -shape[1] :]
        return np.stack([found[row % len(found)][positions[row]] for row in range(batch)])

    def _compare(self, chunk: Chunk, site: Site, tensor: Tensor) -> Tensor:
        expected = self._expected(site, chunk, tuple(tensor.shape))
        if expected is None:
            return tensor
        got = self._adapter.to_numpy(tensor)
        if not self._judge(chunk, site, got, expected) or site in self._left_alone:
            return tensor
        return self._adapter.refill(self._adapter.copy(tensor), expected)

    def _compare_logits(self, chunk: Chunk, logits: Array) -> None:
        got = logits[:, None]
        expected = self._expected(Site(), chunk, got.shape)
        if expected is None:
            raise Discard(f"with a cache its logits have another shape, {list(logits.shape)}")
        self._judge(chunk, Site(), got, expected)

    def _judge(self, chunk: Chunk, site: Site, got: Array, expected: Array) -> bool:
        """Whether they differ at all. `expected` is given the call's own values for padding."""
        count = got.shape[1]
        is_padding = ~chunk.mask(chunk.end)[:, -count:]
        expected[is_padding] = got[is_padding]
        if np.array_equal(got, expected):
            return False
        errors = token_errors(got, expected)
        errors[is_padding] = 0
        self.total_errors[site] += float(errors.sum())
        outside = errors > self._limit
        self.worst_error = max(self.worst_error, float(errors.max(where=~outside, initial=0)))
        if outside.any():
            slot, row = map(int, np.argwhere(outside.T)[0])
            token = int(chunk.positions[row, slot - count])
            vectors = got[row, slot].copy(), expected[row, slot].copy()
            error = float(errors[row, slot])
            self.mismatches.append(
                Mismatch(site, chunk.start, outside, row, token, error, *vectors)
            )
        return True
