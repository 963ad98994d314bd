"""The shapes of prompts that the check tries, from the sizes that the test declares."""

import numpy as np

from pytest_dlbench.checks.decoding.prompts import Prompts, declared_sizes, nearest
from pytest_dlbench.checks.decoding.running import LanguageModel
from pytest_dlbench.dims import Dim

# The small example: each row's padding, the prompt's length and the steps. The second row is
# shorter than the convolution of a state-space model, which has four taps. The steps pass 8 and 16
# slots, where a small page or window is full.
_SMALL_PADDING, _SMALL_DEPTH, _SMALL_STEPS = (0, 5, 2), 7, 11
# At the timed depth. The second step reads what the first has written.
_TIMED_STEPS = 2
# A table of positions may begin with rows that no token gets, as OPT's does.
_SPARE_POSITIONS = (0, 1, 2)
# The pages of a paged cache are powers of two, seldom larger than this.
_LARGEST_PAGE = 256
# One step fills a page, one begins the next, and one reads what that has written.
_PAGE_STEPS = 3


class Shapes:
    """Each is `Prompts` whose tokens have yet to be drawn. `timed` has the test's own."""

    def __init__(self, model: LanguageModel, timed: Prompts) -> None:
        self._model = model
        self._timed = timed
        _, length = declared_sizes(model.case)
        # A causal model takes every beginning of a prompt, so a fixed length is only the longest.
        self._length = length if isinstance(length, Dim) else Dim("depth", timed.depth)
        # Timing itself takes one step after the prompt.
        most_slots = self._length.largest + 1
        self._most_slots = min(most_slots, model.decoder.most_positions or most_slots)

    @property
    def all(self) -> list[Prompts]:
        """Each shape once."""
        shapes = (self.small, *self._at_timed_depth, self._across_pages)
        return list({(*one.padding, one.depth, one.slots): one for one in shapes}.values())

    @property
    def _at_timed_depth(self) -> list[Prompts]:
        timed = self._timed
        if not self._second_step_may_crash:
            room = (self._model.decoder.most_positions or timed.depth + _TIMED_STEPS) - timed.depth
            return [timed.resized(timed.padding, timed.depth, min(_TIMED_STEPS, room))]
        depth = self._length.nearest(timed.depth - 1)
        padding = np.minimum(timed.padding, depth - 1)
        return [
            timed.resized(timed.padding, timed.depth, 1),
            timed.resized(padding, depth, self._steps(depth, _TIMED_STEPS)),
        ]

    @property
    def _second_step_may_crash(self) -> bool:
        """On a GPU, a model refuses a position past the end of a table with a device assert."""
        case = self._model.case
        if case.cell.device == "cpu" or self._model.decoder.most_positions is not None:
            return False
        sizes = {size for array in case.initial.values() for size in array.shape}
        return any(self._timed.depth + 1 + spare in sizes for spare in _SPARE_POSITIONS)

    def within_declared(self, prompts: Prompts) -> Prompts | None:
        """The same with fewer steps, or None if it goes no further than the test declares."""
        if prompts.slots <= self._most_slots:
            return None
        return prompts.resized(prompts.padding, prompts.depth, self._most_slots - prompts.depth)

    @property
    def small(self) -> Prompts:
        """Several rows with unequal padding, over many steps."""
        batch = nearest(self._model.batch, len(_SMALL_PADDING))
        depth = self._length.nearest(min(_SMALL_DEPTH, self._most_slots // 2))
        padding = np.resize(_SMALL_PADDING if batch > 1 else max(_SMALL_PADDING), batch)
        most_padding = depth - 1 if self._model.takes_mask else 0
        steps = self._steps(depth, _SMALL_STEPS)
        return self._timed.resized(np.minimum(padding, most_padding), depth, steps)

    @property
    def least(self) -> Prompts:
        return self._unpadded(self._length.nearest(1), 1)

    @property
    def _across_pages(self) -> Prompts:
        """A lone row, which often has kernels of its own, where pages of many sizes end."""
        page = _LARGEST_PAGE
        while page > 1 and page - 1 + _PAGE_STEPS > self._timed.slots:
            page //= 2
        return self._unpadded(self._length.nearest(page - 1), _PAGE_STEPS)

    def _unpadded(self, depth: int, steps: int) -> Prompts:
        padding = [0] * self._model.fewest_rows
        return self._timed.resized(padding, depth, self._steps(depth, steps))

    def _steps(self, depth: int, wanted: int) -> int:
        return max(min(wanted, self._most_slots - depth), 0)
