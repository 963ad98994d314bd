"""Cached calls of the zoo's decoders in JAX. Under `jit` the cache is donated, not copied."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax

from pytest_dlbench.decoding import CacheSpec
from pytest_dlbench.frameworks.jax import training
from pytest_dlbench.frameworks.jax.modules import Module, purely
from pytest_dlbench.zoo.caching import CURRENT, CachedCall, ChunkTensors, Runner


def runner(model: Module, spec: CacheSpec) -> Runner:
    run = partial(_run, model)
    if spec.mode is None:
        return run
    if spec.mode == "eager":
        return training.compiled(run, spec.mode, ())
    parameters = [one for module in model.walk() for one in module.parameters.values()]

    def pure(weights: list[Any], chunk: ChunkTensors, is_prompt: bool, buffers: Any) -> Any:
        return purely(lambda: run(chunk, is_prompt, buffers), parameters, weights)[0]

    jitted = jax.jit(pure, static_argnames="is_prompt", donate_argnames="buffers")
    return lambda *arguments: jitted([one.value for one in parameters], *arguments)


def _run(
    model: Module, chunk: ChunkTensors, is_prompt: bool, buffers: Sequence[Any]
) -> tuple[Any, Sequence[Any]]:
    call = CachedCall(chunk, is_prompt, buffers)
    with CURRENT.running(call):
        return model(chunk.tokens)[:, -1], call.buffers
