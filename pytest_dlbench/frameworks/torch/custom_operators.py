"""Holds a registered operator to what it tells torch about itself, with `torch.library.opcheck`."""

import re
import warnings
from collections.abc import Hashable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from pytest_dlbench.frameworks.torch import tensors

_TORCHS_OWN = frozenset(
    {"aten", "prim", "prims", "rngprims", "debugprims", "profiler", "export", "sparse", "_native"}
    | {"inductor", "inductor_prims", "mkl", "mkldnn", "mkldnn_prepacked", "onednn"}
    | {"quantized", "_quantized", "quantization", "quantized_decomposed"}
    | {"c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd"}
    | {"_dtensor", "fsdp", "symm_mem"}
)
# opcheck raises alike when an operator is wrong and when it cannot be tested, as with no fake
# kernel or in fp8. Only the text tells its verdicts apart. Its fourth test is left out: that takes
# seconds, and fails correct operators that use atomics or have no gradient.
_VERDICTS = {
    "test_schema": re.compile("not defined (as mutable|to alias)|alias unexpectedly|return input"),
    "test_autograd_registration": re.compile("does not have an autograd kernel"),
    # A fake kernel cannot know where in its scratch space the real one finds an aligned address.
    "test_faketensor": re.compile("^When comparing the output(?!.*[Ss]torage offset)", re.DOTALL),
}
_NUMBERS_AND_NAMES = (int, float, complex, str, torch.dtype, torch.device, type(None))


def is_custom(operator: object) -> bool:
    return isinstance(operator, torch._ops.OpOverload) and operator.namespace not in _TORCHS_OWN


class CustomCall:
    """One call of a registered operator, with copies of its arguments as they were before it."""

    def __init__(self, operator: torch._ops.OpOverload, args: Any, kwargs: Any) -> None:
        self.name = str(operator).removesuffix(".default")
        self._operator = operator
        self._args, self._kwargs = tree_map_only(torch.Tensor, _copy, (args, kwargs))
        self._leaves = tree_leaves((self._args, self._kwargs))

    @property
    def signature(self) -> Hashable:
        return (self._operator, *map(_describe, self._leaves))

    def violation(self) -> str | None:
        # Another call could change an object, and only tensors are copied.
        if not all(isinstance(leaf, (torch.Tensor, *_NUMBERS_AND_NAMES)) for leaf in self._leaves):
            return None
        with warnings.catch_warnings(), torch.enable_grad():
            warnings.simplefilter("ignore")
            results = torch.library.opcheck(
                self._operator,
                self._args,
                self._kwargs,
                test_utils=tuple(_VERDICTS),
                raise_exception=False,
            )
        for test, result in results.items():
            if _VERDICTS[test].search(str(result)):
                return f"opcheck's {test} says: {_first_sentence(str(result))}"
        return None


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """Inside an autograd function, an operator is not asked for a gradient."""
    wants_gradient = tensor.requires_grad and torch.is_grad_enabled()
    with torch.no_grad():
        return tensors.copy(tensor).requires_grad_(wants_gradient)


def _describe(leaf: object) -> Hashable:
    if isinstance(leaf, torch.Tensor):
        return (leaf.shape, leaf.stride(), leaf.dtype, leaf.requires_grad)
    return repr(leaf)


def _first_sentence(text: str) -> str:
    return " ".join(text.split()).split(". ")[0].rstrip(".!")
