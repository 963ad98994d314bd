"""The tokens that a language model is timed and checked on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import values
from pytest_dlbench.checks.arguments.slots import Slot
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.tensor_names import input_name
from pytest_dlbench.decoding import MASK_KEYWORD, TOKENS_KEYWORD, Chunk, Decoder
from pytest_dlbench.dims import Dim, Size, timed_size
from pytest_dlbench.errors import DlbenchError

_USAGE = (
    'Prefill and decode take a batch of tokens, as in Input(Dim("batch", 2), Dim("seq", 128), '
    f'integers=32_000), and perhaps kwargs={{"{MASK_KEYWORD}": mask}}.'
)
# Among fewer different tokens than this, two rows or slots too often agree by chance.
_FEWEST_TOKENS = 16


@dataclass(frozen=True)
class Prompts:
    """A batch of prompts, padded on the left, and the tokens that are then decoded one by one.

    Attributes:
        tokens: Of shape (batch, depth + steps).
        padding: For each row, how many of its first slots hold padding.
        choices: The tokens that others may be drawn from.
    """

    tokens: Array
    padding: Array
    depth: int
    choices: range

    @classmethod
    def timed(cls, case: Case, decoder: Decoder) -> "Prompts":
        """The test's own, with one step if the model has a position left for it."""
        tokens, mask = require_tokens(case)
        batch, depth = tokens.shape
        # As `generate` wants it. A stable sort keeps each row's tokens in their order.
        tokens = np.take_along_axis(tokens, np.argsort(mask, axis=1, kind="stable"), axis=1)
        choices = range(tokens[mask].min(), tokens[mask].max() + 1)
        if len(choices) < _FEWEST_TOKENS and decoder.vocabulary:
            choices = range(min(decoder.vocabulary, max(choices.stop, _FEWEST_TOKENS)))
        steps = 1 if decoder.most_positions is None or depth < decoder.most_positions else 0
        following = _draw(values.generator(0, "next tokens"), choices, (batch, steps))
        return cls(np.hstack([tokens, following]), depth - mask.sum(axis=1), depth, choices)

    @property
    def batch(self) -> int:
        return len(self.tokens)

    @property
    def slots(self) -> int:
        return int(self.tokens.shape[1])

    @property
    def chunks(self) -> list[Chunk]:
        """The prompt, and then each step."""
        prompt = Chunk(self.tokens[:, : self.depth], 0, self.padding)
        starts = range(self.depth, self.slots)
        return [prompt, *(Chunk(self.tokens[:, [at]], at, self.padding) for at in starts)]

    def redrawn(self, rng: np.random.Generator) -> "Prompts":
        """With other tokens, in the padding too."""
        return replace(self, tokens=_draw(rng, self.choices, self.tokens.shape))

    def resized(self, padding: Sequence[int] | Array, depth: int, steps: int) -> "Prompts":
        """With a row for each number in `padding`. Its tokens have yet to be drawn."""
        tokens = np.zeros((len(padding), depth + steps), np.int64)
        return Prompts(tokens, np.asarray(padding), depth, self.choices)


def declared_sizes(case: Case) -> tuple[Size, Size]:
    """The batch and the length of the test's tokens."""
    batch, length = _slots(case)[0].dims
    return batch, length


def nearest(size: Size, wanted: int) -> int:
    """Only a `Dim` may be other than it is timed."""
    return size.nearest(wanted) if isinstance(size, Dim) else timed_size(size)


def _draw(rng: np.random.Generator, choices: range, shape: tuple[int, ...]) -> Array:
    return rng.integers(choices.start, choices.stop, shape)


def _slots(case: Case) -> tuple[Slot, Slot | None]:
    """Those of the tokens and of the mask. Raises if the call has any other tensor."""
    slots = {slot.name: slot for slot in case.arguments.slots}
    tokens_slot = slots.pop(input_name(0), None) or slots.pop(input_name(TOKENS_KEYWORD), None)
    mask_slot = slots.pop(input_name(MASK_KEYWORD), None)
    if slots:
        raise DlbenchError(f"{_USAGE} There is no place for {', '.join(slots)}.")
    if tokens_slot is None or tokens_slot.floating or len(tokens_slot.dims) != 2:
        raise DlbenchError(f"{_USAGE} The first argument is not integers with two axes.")
    return tokens_slot, mask_slot


def require_tokens(case: Case) -> tuple[Array, Array]:
    """The timed tokens, and whether each is real."""
    tokens_slot, mask_slot = _slots(case)
    tokens = values.argument(tokens_slot, case.timed, case.cell.dtype).astype(np.int64)
    if not tokens.size:
        raise DlbenchError(
            f"The tokens are empty, with the shape {list(tokens.shape)}. Give at least one prompt "
            "of at least one token."
        )
    mask = np.ones(tokens.shape, bool)
    if mask_slot:
        mask = values.argument(mask_slot, case.timed, case.cell.dtype) != 0
    if mask.shape != tokens.shape or not mask.any(axis=1).all():
        raise DlbenchError(
            f"{MASK_KEYWORD} needs the tokens' shape, {list(tokens.shape)}, and a 1 in every row."
        )
    return tokens, mask
