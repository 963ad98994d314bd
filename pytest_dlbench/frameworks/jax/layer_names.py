"""Names a model's layers in JAX's traces. Few libraries do, and none by a layer's path."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax

from pytest_dlbench.adapter import Part

PREFIX = "layer="
_OURS = re.compile(rf"{PREFIX}([^/()]+)")
# A transformation wraps the first scope inside it, as in "transpose(jvp(attention))".
_TRANSFORMED = re.compile(r"(?:(?!jit\()\w+\()+(.*?)\)+")
# What JAX itself puts among the scopes: functions, control flow and the formula of an einsum.
_JAX_SCOPES = re.compile(
    r"jit\(.*|while|body|cond|branch_\d+_fun|closed_call|checkpoint|rematted_computation|"
    r"custom_[jv][vj]p_call|.*->.*|"
)


@contextmanager
def named(part: Part) -> Iterator[None]:
    """The scope names what is compiled, and the annotation what is run at once."""
    if not part.name:
        yield
        return
    name = PREFIX + re.sub(r"[/()#]", "_", part.name)
    with jax.named_scope(name), jax.profiler.TraceAnnotation(name):
        yield


class Naming(ExitStack):
    """Its `hook` names each part from its entry to its result, or until this is closed."""

    def __init__(self) -> None:
        super().__init__()
        self._entered: list[ExitStack] = []

    def hook(self, part: Part, entering: bool, value: Any) -> Any:
        if entering:
            self._entered.append(self.enter_context(ExitStack()))
            self._entered[-1].enter_context(named(part))
        else:
            self._entered.pop().close()
        return value


def layer_of(path: str) -> str | None:
    """The innermost layer in an instruction's path, or else the scopes that its code named."""
    if ours := _OURS.findall(path):
        return str(ours[-1])
    *scopes, _primitive = path.partition(";")[0].split("/")
    bare = [match[1] if (match := _TRANSFORMED.fullmatch(scope)) else scope for scope in scopes]
    return "/".join(scope for scope in bare if not _JAX_SCOPES.fullmatch(scope)) or None
