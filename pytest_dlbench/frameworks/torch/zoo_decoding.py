"""Cached calls of the zoo's decoders in torch. The cache is written in place."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from pytest_dlbench.decoding import CacheSpec
from pytest_dlbench.frameworks.torch import training
from pytest_dlbench.zoo.caching import CURRENT, CachedCall, ChunkTensors, Runner


def runner(model: nn.Module, spec: CacheSpec) -> Runner:
    forward = training.autocast(model, spec.device) if spec.autocast else model
    forward = training.compiled(forward, spec.mode or "eager", ())

    def run(chunk: ChunkTensors, is_prompt: bool, buffers: Sequence[Any]) -> tuple[Tensor, Any]:
        with CURRENT.running(CachedCall(chunk, is_prompt, buffers)):
            return forward(chunk.tokens)[:, -1], buffers

    return run
