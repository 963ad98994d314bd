"""What a file's inputs are given: saved values if there are any, and otherwise drawn ones."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from pytest_dlbench.adapter import Array, Shape
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.frameworks.onnxruntime import samples
from pytest_dlbench.frameworks.onnxruntime.sessions import OnnxTensor
from pytest_dlbench.inputs import INTEGER_DTYPES, Derived, Dim, Input

_VARIED_DTYPES = ("float64", "float32", "float16", "bool", *INTEGER_DTYPES)
_WORDS = ("monday", "Tuesday", "the quick fox", "42")
# A file does not say how long a sequence is.
_SEQUENCE_LENGTH = 3


def tensor_type(kind: Any) -> Any:
    """That of a tensor, or of the tensors in a sequence or an optional value. Otherwise None."""
    for holder in ("sequence_type", "optional_type"):
        if kind.HasField(holder):
            return tensor_type(getattr(kind, holder).elem_type)
    return kind.tensor_type if kind.tensor_type.elem_type else None


def dtype_of(value: Any) -> Any:
    tensor = tensor_type(value.type)
    return None if tensor is None else onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)


def is_supported(dtype: Any) -> bool:
    """Whether the runtime takes and gives it as a NumPy array."""
    return dtype.name in _VARIED_DTYPES or dtype.kind in "uO"


def _is_sequence(value: Any) -> bool:
    return any(
        t.HasField("sequence_type") for t in (value.type, value.type.optional_type.elem_type)
    )


def _declared_sizes(value: Any) -> list[int | str] | None:
    """An open size is its name, or "N" if it has none. None if even the rank is open."""
    tensor = tensor_type(value.type)
    if not tensor.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "N"
        for dim in tensor.shape.dim
    ]


def _written(sizes: Sequence[object]) -> str:
    return "x".join(map(str, sizes))


def _fits(sizes: Sequence[int | str], shape: Shape) -> bool:
    pairs = zip(sizes, shape, strict=False)
    return len(sizes) == len(shape) and all(isinstance(a, str) or a == b for a, b in pairs)


class Feeds:
    """The arguments of a file's callable.

    Attributes:
        arguments: What `dlbench` is given, by the input's name.
        fixed: The values of the inputs that dlbench cannot vary, such as strings.
        advice: How to give the inputs other values.
    """

    def __init__(self, path: Path, graph: Any, batch: Dim, sample: Shape | None) -> None:
        self._path, self._batch, self._sample = path, batch, sample
        constants = {tensor.name for tensor in graph.initializer}
        inputs = [value for value in graph.input if value.name not in constants]
        self._dtypes = {value.name: self._dtype(value) for value in inputs}
        self._named_sizes: dict[str, int] = {}
        self._has_used_sample = False
        self.arguments: dict[str, Any] = {}
        self.fixed: dict[str, Any] = {}
        saved, self._source = samples.read(path, inputs)
        saved = {v.name: self._checked(v, saved[v.name]) for v in inputs if v.name in saved}
        for value in inputs:
            name = value.name
            given = saved[name] if name in saved else self._drawn(value)
            parts = given if isinstance(given, list) else [given]
            if any(isinstance(part, np.ndarray) and not _can_vary(part) for part in parts):
                self.fixed[name] = given
            else:
                self.arguments[name] = _as_argument(given) if name in saved else given
        drawn = [name for name in self._dtypes if name not in saved]
        self.advice = samples.advice(path, drawn)
        if saved and not drawn:
            self.advice = f"Change the values in {self._source}."
        self.notes = [f"values from {self._source}: {', '.join(saved)}"] if saved else []
        if integers := [name for name in drawn if self._dtypes[name].kind in "iu"]:
            self.notes.append(
                f"these inputs were filled with random 0s and 1s: {', '.join(integers)}"
            )

    def by_name(self, arguments: Sequence[Any]) -> dict[str, Any]:
        """Every input, in the dtype that the file declares."""
        pairs = zip(self.arguments, arguments, strict=True)
        return self.fixed | {name: _cast(given, self._dtypes[name]) for name, given in pairs}

    def _dtype(self, value: Any) -> Any:
        dtype = dtype_of(value)
        if dtype is None or not is_supported(dtype):
            kind = dtype or (value.type.WhichOneof("value") or "no type").removesuffix("_type")
            raise DlbenchError(
                f"{self._path.name} takes {value.name} as {kind}, which dlbench cannot pass to "
                "ONNX Runtime. Export it with an input of floats, integers or strings."
            )
        return dtype

    def _checked(self, value: Any, saved: Any) -> Any:
        """Saved values in the input's dtype. Their shape settles the sizes that have names."""
        dtype, sizes = self._dtypes[value.name], _declared_sizes(value)
        if _is_sequence(value):
            return _cast(list(saved), dtype)
        kinds = {"f": "fiub", "O": "UO", "b": "b"}.get(dtype.kind, "iub")
        if saved.dtype.kind not in kinds or not (sizes is None or _fits(sizes, saved.shape)):
            raise DlbenchError(
                f"{self._source} holds {value.name} as {saved.dtype}{list(saved.shape)}, and "
                f"{self._path.name} takes {'string' if dtype.kind == 'O' else dtype}{sizes or []}. "
                "Save it in that form."
            )
        self._note_sizes(sizes or [], saved.shape)
        return _cast(saved, dtype)

    def _note_sizes(self, sizes: Sequence[int | str], shape: Shape) -> None:
        for size, number in zip(sizes, shape, strict=False):
            if isinstance(size, str) and size != "N":
                self._named_sizes.setdefault(size, number)

    def _dims(self, value: Any) -> list[Any]:
        declared = _declared_sizes(value)
        if declared is None:
            declared = ["N"] * (1 + len(self._sample or [0]))
        sizes = [self._named_sizes.get(s, s) if isinstance(s, str) else s for s in declared]
        if any(isinstance(size, str) for size in sizes[1:]):
            sizes[1:] = self._sample_for(value.name, sizes[1:])
        return [self._batch if isinstance(size, str) else size for size in sizes]

    def _sample_for(self, name: str, sizes: Sequence[int | str]) -> Shape:
        if self._sample and _fits(sizes, self._sample):
            self._has_used_sample = True
            self._note_sizes(sizes, self._sample)
            return self._sample
        cause = f"{self._path.name} leaves the shape of {name} open"
        if self._has_used_sample:
            advice = samples.advice(self._path, [name])
            raise DlbenchError(f"{cause}, and --dl-input is taken by another input. {advice}")
        if self._sample:
            cause += f", but {_written(self._sample)} does not fit it"
        shape = _written(["N" if isinstance(size, str) else size for size in sizes])
        raise DlbenchError(f"{cause}. Give it as --dl-input {shape}.")

    def _drawn(self, value: Any) -> Any:
        dims, dtype = self._dims(value), self._dtypes[value.name]
        if _is_sequence(value):
            return [_to_draw(dims, dtype) for _ in range(_SEQUENCE_LENGTH)]
        return _to_draw(dims, dtype)


def _can_vary(array: Array) -> bool:
    return array.size > 0 and array.dtype.name in _VARIED_DTYPES


def _cast(given: Any, dtype: Any) -> Any:
    if isinstance(given, list):
        return [_cast(part, dtype) for part in given]
    return np.asarray(given).astype(dtype)


def _as_argument(saved: Any) -> Derived:
    """As a plain tensor, it would be cast to the test's precision."""

    def saved_values() -> Any:
        if isinstance(saved, list):
            return [part.copy().view(OnnxTensor) for part in saved]
        return saved.copy().view(OnnxTensor)

    return Derived(saved_values)


def _in_fp64(tensor: Array) -> Array:
    return tensor.astype(np.float64)


def _to_draw(dims: Sequence[Any], dtype: Any) -> Any:
    """An argument that dlbench draws, or the values themselves if it cannot vary them."""
    shape = [dim.size if isinstance(dim, Dim) else dim for dim in dims]
    if 0 in shape:
        return np.empty(shape, dtype)
    if dtype.kind == "b":
        return Input(*dims, mask=True)
    if dtype.name in INTEGER_DTYPES:
        # The file does not say how many tokens there are. 0 and 1 suit masks and segments too.
        return Input(*dims, integers=2, dtype=dtype.name)
    if dtype.name == "float64":
        return Derived(_in_fp64, Input(*dims, grad=False))
    if dtype.kind == "f":
        return Input(*dims, grad=False, dtype="fp16" if dtype.name == "float16" else None)
    choices = np.array(_WORDS if dtype.kind == "O" else (0, 1), dtype)
    return np.asarray(np.random.default_rng(0).choice(choices, shape), dtype)
