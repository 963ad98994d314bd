"""Cached calls of the zoo's decoders in TensorFlow. The cache is variables, written in place."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from pytest_dlbench.decoding import CacheSpec
from pytest_dlbench.frameworks.tensorflow import compiling
from pytest_dlbench.zoo.caching import CURRENT, CachedCall, ChunkTensors, Runner


def buffer(zeros: Any) -> Any:
    with tf.device(zeros.device):
        return tf.Variable(zeros, trainable=False)


def runner(model: Any, spec: CacheSpec) -> Runner:
    def last_logits(chunk: ChunkTensors, is_prompt: bool, buffers: Sequence[Any]) -> Any:
        with CURRENT.running(CachedCall(chunk, is_prompt, buffers)):
            return model(chunk.tokens, training=False)[:, -1]

    compiled = compiling.compiled(last_logits, spec.mode or "eager", ())
    return lambda chunk, is_prompt, buffers: (compiled(chunk, is_prompt, buffers), buffers)
