"""Compiling for one call on small arrays, where optimizing takes far longer than the call."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import jax
from jax._src import compiler

# Together they make compiling for a CPU five to ten times as fast. They choose how machine code is
# made from XLA's program, and leave that program alone.
_LEVEL = "xla_backend_optimization_level"
_OPTIONS = {
    _LEVEL: 0,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}
_OVERRIDES = "env_options_overrides"
# It is part of the key of JAX's caches, so no timed call gets code that was compiled quickly.
_IS_QUICK = jax.make_user_context(False)


@contextmanager
def quickly() -> Iterator[None]:
    """`jit` takes these options only outside any transformation, so they go in further down."""
    usual = compiler.get_compile_options
    options = _known_options()
    if jax.config.jax_enable_x64 and _LEVEL in options:
        # A convolution in float64 is XLA's own loops, which level 0 makes many times slower.
        options = options | {_LEVEL: 1}

    def with_options(*args: Any, **kwargs: Any) -> Any:
        is_for_cpu = getattr(kwargs.get("backend"), "platform", None) == "cpu"
        if is_for_cpu and _IS_QUICK.value:  # Another thread may be compiling too.
            kwargs[_OVERRIDES] = options | dict(kwargs.get(_OVERRIDES) or {})
        return usual(*args, **kwargs)

    compiler.get_compile_options = with_options
    try:
        with _IS_QUICK(True):
            yield
    finally:
        compiler.get_compile_options = usual


@cache
def _known_options() -> dict[str, Any]:
    """XLA's options come and go, and it refuses one that it does not know."""
    known = {}
    for name, value in _OPTIONS.items():
        with suppress(jax.errors.JaxRuntimeError):
            jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
            known[name] = value
    return known
