"""The memory that a call adds on a GPU, from JAX's peak, which cannot be reset."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from pytest_dlbench.frameworks.jax import tensors

_BLOCK = 2**20
# JAX never gives memory back, and the other side of a gate needs as much.
_MOST_OF_THE_POOL = 0.5


def peak_memory(device: str, run: Callable[[], object]) -> int | None:
    """An array fills the gap up to the earlier peak meanwhile, so that the call has to pass it.

    None if there is no room for that, and the call stays below the peak.
    """
    place = tensors.native_device(device)
    stats = place.memory_stats()
    blocks = math.ceil((stats["peak_bytes_in_use"] - stats["bytes_in_use"]) / _BLOCK)
    if stats["peak_bytes_in_use"] > _MOST_OF_THE_POOL * stats["bytes_limit"]:
        blocks = 0
    filler = jax.block_until_ready(jnp.zeros((blocks, _BLOCK), jnp.uint8, device=place))
    before = place.memory_stats()
    run()
    peak = place.memory_stats()["peak_bytes_in_use"]
    filler.delete()
    if peak == before["peak_bytes_in_use"] > before["bytes_in_use"]:
        return None
    return int(peak - before["bytes_in_use"])
