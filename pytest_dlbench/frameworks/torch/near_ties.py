"""Makes one pass settle the near ties of a ranking as an earlier pass did.

Rounding may send a token to its third best expert in the place of its second best. Both are right,
but nothing after that can be compared element by element unless both passes choose alike.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from pytest_dlbench.frameworks.torch.eager_mode import EagerMode

_aten = torch.ops.aten
# The operators that return values with their indices, and the position of their `dim`.
_RANKINGS = {_aten.topk.default: 2, _aten.max.dim: 1}

# Given the scores, the axis that is ranked and the chosen indices, returns the indices to use.
_OnRanking = Callable[[torch.Tensor, int, torch.Tensor], torch.Tensor]


class TorchNearTies:
    """The indices that one pass chose, in order.

    Args:
        tolerance: Scores are tied if they differ by this share of the largest that was chosen.
    """

    def __init__(self, tolerance: float) -> None:
        self.has_ranked = False
        self._tolerance = tolerance
        self._chosen: list[torch.Tensor] = []

    def recording(self) -> AbstractContextManager[Any]:
        def record(scores: torch.Tensor, axis: int, indices: torch.Tensor) -> torch.Tensor:
            self._chosen.append(indices.clone())
            return indices

        return _WatchRankings(record)

    def repeating(self) -> AbstractContextManager[Any]:
        remaining = iter(self._chosen)

        def repeat(scores: torch.Tensor, axis: int, indices: torch.Tensor) -> torch.Tensor:
            self.has_ranked = True
            earlier = next(remaining, None)
            if earlier is None or earlier.shape != indices.shape or earlier.equal(indices):
                return indices
            if earlier.max() >= scores.shape[axis]:
                return indices  # The pass took another path.
            own = scores.gather(axis, indices)
            allowed = self._tolerance * own.abs().amax(axis, keepdim=True)
            is_tied = (scores.gather(axis, earlier) - own).abs() <= allowed
            return torch.where(is_tied.all(axis, keepdim=True), earlier, indices)

        return _WatchRankings(repeat)


class _WatchRankings(EagerMode):
    def __init__(self, on_ranking: _OnRanking) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_ranking = on_ranking

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func not in _RANKINGS or not (args[0].is_floating_point() and args[0].ndim):
            return result
        scores, position = args[0], _RANKINGS[func]
        axis = args[position] if len(args) > position else -1
        values, indices = result
        along_axis = indices if indices.ndim == scores.ndim else indices.unsqueeze(axis)
        chosen = self._on_ranking(scores, axis, along_axis)
        if chosen is along_axis:
            return result
        return scores.gather(axis, chosen).view_as(values), chosen.view_as(indices)
