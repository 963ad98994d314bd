"""A module's weights that are tensor subclasses, or that torch.ao has packed.

Their storage cannot be swapped. The module is handed another tensor instead, and the user's own is
never written.
"""

import sys
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch

from pytest_dlbench.adapter import Array
from pytest_dlbench.errors import CannotRun, DlbenchError
from pytest_dlbench.frameworks.torch import subclasses, tensors

# Where torchao's tensors note that their kernels quantise the other operand as well.
_INPUT_QUANTISERS = ("act_quant_kwargs", "activation_quantization")
# Eight bits for values from minus the largest to the largest. torch.ao uses seven of them.
_INT8_STEP = 2 / 254
_INT7_STEP = 2 / 127
# NF4's values lie further apart near its ends, by up to this many times an even step.
_UNEVEN_STEPS = 2.3


class WrappedWeight:
    """A parameter or buffer that is a tensor subclass. A tied one has several `holders`."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.key = id(tensor)
        self.original = tensor
        self.holders: list[tuple[dict[str, Any], str]] = []
        self._by_dtype: dict[str, torch.Tensor] = {}

    @property
    def tensor(self) -> torch.Tensor:
        table, name = self.holders[0]
        current: torch.Tensor = table[name]
        return current

    def restore(self) -> None:
        self._install(self.original)
        self._by_dtype.clear()

    def _install(self, tensor: torch.Tensor) -> None:
        for table, name in self.holders:
            table[name] = tensor

    def _converted(self, source: torch.Tensor, dtype: str, device: str) -> torch.Tensor:
        made = subclasses.converted(
            source, tensors.native_dtype(dtype), tensors.native_device(device)
        )
        if made is self.original or not isinstance(self.original, torch.nn.Parameter):
            return made
        return torch.nn.Parameter(made, self.original.requires_grad)


class FrozenSubclass(WrappedWeight):
    """A `PackedWeight` that is a tensor subclass."""

    multiplied = 0

    @property
    def nbytes(self) -> int:
        return tensors.describe(self.tensor).nbytes

    @property
    def step(self) -> float:
        data = max(subclasses.parts(self.original), key=torch.numel)
        if data.is_floating_point():
            return torch.finfo(data.dtype).eps
        if data.numel() == self.original.numel():
            return 2 / max(int(data.max()) - int(data.min()), 1)
        levels: float = 2 ** (8 * data.nbytes / self.original.numel())
        return _UNEVEN_STEPS * 2 / (levels - 1)

    @cached_property
    def input_step(self) -> float:
        if all(getattr(self.original, name, None) is None for name in _INPUT_QUANTISERS):
            return 0.0
        data = max(subclasses.parts(self.original), key=torch.numel)
        # Most of an 8-bit float's values are far smaller than the largest, and so are their steps.
        return torch.finfo(data.dtype).eps / 2 if data.is_floating_point() else _INT8_STEP

    @property
    def passes_gradients(self) -> bool:
        return not self.input_step

    def values(self) -> Array | None:
        plain = subclasses.unwrapped(self.original)
        return None if plain is None else tensors.to_numpy(plain)

    def place(self, dtype: str, device: str) -> None:
        # Few take float64, in which `PlainOperators` reads them.
        dtype = "fp32" if dtype == "fp64" else dtype
        if dtype not in self._by_dtype:
            self._by_dtype[dtype] = self._converted(self.original, dtype, device)
        self._install(self._by_dtype[dtype])


class TrainedSubclass(WrappedWeight):
    """A `Variable` that is a tensor subclass. In float64 it is a plain parameter."""

    trainable = True

    @cached_property
    def is_fixed(self) -> bool:
        """One that rounds what is written to it keeps its own values."""
        return any(part.element_size() == 1 for part in subclasses.parts(self.original))

    def load(self, array: Array, dtype: str, device: str) -> None:
        if dtype not in self._by_dtype:
            self._by_dtype[dtype] = self._new(array, dtype, device)
        tensor = self._by_dtype[dtype]
        tensor.grad = None
        if dtype == "fp64" or not self.is_fixed:
            with torch.no_grad():
                tensor.copy_(tensors.create(array, dtype, device))
        self._install(tensor)

    def _new(self, array: Array, dtype: str, device: str) -> torch.Tensor:
        if dtype == "fp64":
            return torch.nn.Parameter(tensors.create(array, dtype, device))
        made = self._converted(self.original.detach().clone(), dtype, device)
        if made.dtype != tensors.native_dtype(dtype):
            raise CannotRun(f"a {type(made).__name__} cannot be cast to {dtype}")
        return made


class PackedByTorch:
    """A `PackedWeight` of one of torch.ao's quantised layers.

    `PlainOperators` can read only that of a dynamically quantised linear layer.
    """

    passes_gradients = False

    def __init__(self, module: Any) -> None:
        self._module = module
        self._is_readable = isinstance(module, torch.ao.nn.quantized.dynamic.Linear)
        # A recurrent layer has several.
        weights = (
            module.get_weight().values() if hasattr(module, "get_weight") else [module.weight()]
        )
        # One that is packed in fp16 is handed out in fp32.
        self.nbytes = sum(weight.numel() * (1 if weight.is_quantized else 2) for weight in weights)
        self.multiplied = sum(weight.numel() for weight in weights)
        is_int8 = all(weight.is_quantized for weight in weights)
        self.step = _INT8_STEP if is_int8 else torch.finfo(torch.float16).eps
        self.input_step = _INT7_STEP if is_int8 and self._is_readable else 0.0

    def values(self) -> Array | None:
        return tensors.to_numpy(self._module.weight().dequantize()) if self._is_readable else None

    def place(self, dtype: str, device: str) -> None:
        if dtype not in ("fp32", "fp64") or device != "cpu":
            raise CannotRun("torch.ao's quantised layers take only fp32, on a CPU")


def _is_packed_by_torch(module: torch.nn.Module) -> bool:
    # torch has deprecated these layers, so they are not imported here.
    quantized = sys.modules.get("torch.ao.nn.quantized")
    if quantized is None:
        return False
    recurrent = quantized.dynamic.modules.rnn
    kinds = (
        quantized.modules.utils.WeightedQuantizedModule,
        recurrent.RNNBase,
        recurrent.RNNCellBase,
    )
    return isinstance(module, kinds)


class UnusualWeights:
    """Collects the weights of this file from modules, each under its first name."""

    def __init__(self) -> None:
        self.packed: dict[str, FrozenSubclass | PackedByTorch] = {}
        self.trained: dict[str, TrainedSubclass] = {}
        self._wrapped: dict[int, WrappedWeight] = {}

    def add(self, stem: str, module: torch.nn.Module) -> list[FrozenSubclass | PackedByTorch]:
        """Returns the packed weights that the module itself holds."""
        if _is_packed_by_torch(module):
            self.packed[f"{stem}weight"] = PackedByTorch(module)
            return [self.packed[f"{stem}weight"]]
        tables: list[Any] = [module._parameters, module._buffers]
        own = [
            self._held(stem, table, name)
            for table in tables
            for name, tensor in table.items()
            if subclasses.is_wrapper(tensor)
        ]
        frozen = [weight for weight in own if isinstance(weight, FrozenSubclass)]
        if not isinstance(module, torch.nn.Embedding):
            for weight in frozen:
                weight.multiplied = weight.original.numel()
        return [*frozen]

    def _held(self, stem: str, table: dict[str, Any], name: str) -> WrappedWeight:
        tensor = table[name]
        if id(tensor) not in self._wrapped:
            weight: WrappedWeight
            if tensor.requires_grad:
                weight = self.trained[stem + name] = TrainedSubclass(tensor)
            else:
                weight = self.packed[stem + name] = FrozenSubclass(tensor)
            self._wrapped[id(tensor)] = weight
        self._wrapped[id(tensor)].holders.append((table, name))
        return self._wrapped[id(tensor)]

    def require_held(self, found: Mapping[str, Any]) -> None:
        """A plain copy of a bare one would run other code than the user's."""
        for name, value in found.items():
            if subclasses.is_wrapper(value) and id(value) not in self._wrapped:
                raise DlbenchError(
                    f"{name} is a {type(value).__name__} that asks for a gradient, and dlbench can "
                    "cast one only in a module. Make it a module's parameter, and pass the module."
                )

    def restore(self) -> None:
        for weight in self._wrapped.values():
            weight.restore()
