"""Draws a large tensor where the kernel runs, a piece at a time, with the framework's operators."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pytest_dlbench.adapter import Shape, SupportsLargeTensors, Tensor
from pytest_dlbench.checks import examples, layouts, thresholds, values
from pytest_dlbench.checks.arguments import Slot
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.inputs import Input

# These regimes have a structure.
_DRAWN_ON_HOST = (examples.TIES, examples.WHOLE, examples.ZEROS)


def is_drawn_on_device(slot: Slot, example: Example) -> bool:
    """Indices and masks have a structure that the host draws, and are seldom the large tensors."""
    return (
        example.on_device
        and example.regime not in _DRAWN_ON_HOST
        and slot.spec is not None
        and slot.floating
        and not slot.feeds_derived
        and not layouts.is_expanded(slot.layout)
        and math.prod(slot.shape(example.sizes)) >= thresholds.PIECE_ON_CPU
    )


@dataclass(frozen=True)
class DeviceValues:
    """Draws an example's tensors on one device. The same seed gives the same values there."""

    adapter: SupportsLargeTensors
    device: str
    example: Example

    def argument(self, slot: Slot, dtype: str) -> Tensor:
        spec = slot.spec
        assert spec is not None
        bounds = values.bounds(spec, dtype)

        def piece(count: int, seed: int) -> Tensor:
            drawn = self._in_range(spec, count, seed)
            return self.adapter.arrays.clip(drawn, *bounds) if bounds else drawn

        return self._from_pieces(slot.name, slot.shape(self.example.sizes), dtype, piece)

    def upstream(self, name: str, shape: Shape, dtype: str) -> Tensor:
        def piece(count: int, seed: int) -> Tensor:
            return self.adapter.random("normal", count, seed, self.device)

        return self._from_pieces(f"upstream {name}", shape, dtype, piece)

    def _in_range(self, spec: Input, count: int, seed: int) -> Tensor:
        regime = self.example.regime
        if values.is_bounded(spec):
            uniform = self.adapter.random("uniform", count, seed, self.device)
            return values.between_bounds(values.shares_in_regime(uniform, regime), spec)
        normal = self.adapter.random("normal", count, seed, self.device)
        return values.beyond_bound(values.normal_in_regime(normal, regime), spec)

    def _from_pieces(
        self, name: str, shape: Shape, dtype: str, piece: Callable[[int, int], Tensor]
    ) -> Tensor:
        seeds = values.generator(self.example.seed, name)
        total = math.prod(shape)
        size = thresholds.piece_size(self.device)

        def pieces() -> Iterator[Tensor]:
            for start in range(0, max(total, 1), size):
                yield piece(min(size, total - start), int(seeds.integers(2**31)))

        return self.adapter.assemble(pieces(), shape, dtype, self.device)
