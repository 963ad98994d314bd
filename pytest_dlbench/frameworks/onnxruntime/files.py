"""A user's .onnx file. ONNX's own evaluator, which is written in NumPy, is its reference."""

import math
from pathlib import Path
from typing import Any

import onnx
from onnx.reference import ReferenceEvaluator

from pytest_dlbench.adapter import Array, ModelFile, Shape
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.frameworks.onnxruntime.sessions import OnnxSession
from pytest_dlbench.inputs import Dim, Input

# Before this, the evaluator runs batch norm in training mode if the file records a momentum.
_TRUSTED_OPSET = 14
# The checker's error may hold the whole graph.
_LONGEST_QUOTE = 200


def open_model(path: Path, batch: Dim, sample: Shape | None) -> ModelFile:
    """Its floating-point constants count as its parameters."""
    try:
        model = onnx.load(path, format="protobuf")
        onnx.checker.check_model(path)
    except Exception as error:
        cause = " ".join(str(error).split())[:_LONGEST_QUOTE]
        raise DlbenchError(
            f"{path} is not a valid ONNX model ({cause}). Export it again."
        ) from None
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    given = [value for value in model.graph.input if value.name not in constants]
    inputs = [_input(path, value, batch, sample) for value in given]
    if any(o.version < _TRUSTED_OPSET for o in model.opset_import if o.domain in ("", "ai.onnx")):
        model = onnx.version_converter.convert_version(model, _TRUSTED_OPSET)

    def reference(*arrays: Array) -> Any:
        feed = {v.name: array.astype(_dtype(v)) for v, array in zip(given, arrays, strict=True)}
        outputs = list(ReferenceEvaluator(model).run(None, feed))
        return outputs[0] if len(outputs) == 1 else outputs

    floats = (t for t in constants.values() if t.data_type == onnx.TensorProto.FLOAT)
    parameters = sum(math.prod(tensor.dims) for tensor in floats)
    return ModelFile(OnnxSession(str(path)), inputs, reference, parameters)


def _dtype(value: Any) -> Any:
    return onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)


def _dims(path: Path, value: Any, batch: Dim, sample: Shape | None) -> list[Dim | int]:
    """The file gives 0 for a size that it leaves open."""
    sizes = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
    if not all(sizes[1:]):
        if sample is None or len(sample) != len(sizes) - 1:
            shape = "x".join(str(size or "N") for size in sizes[1:])
            raise DlbenchError(
                f"{path.name} leaves the shape of {value.name} open. Give it as --dl-input {shape}."
            )
        sizes[1:] = sample
    return [size or batch for size in sizes]


def _input(path: Path, value: Any, batch: Dim, sample: Shape | None) -> Input:
    dims = _dims(path, value, batch, sample)
    dtype = _dtype(value) if value.type.HasField("tensor_type") else None
    if dtype is not None and dtype.kind == "b":
        return Input(*dims, mask=True)
    if dtype is not None and dtype.kind in "iu":
        # The file does not say how many tokens there are. 0 and 1 suit masks and segments too.
        return Input(*dims, integers=2, dtype=dtype.name)
    if dtype != "float32":
        raise DlbenchError(
            f"{path.name} takes {value.name} as {dtype or 'no tensor'}, and ONNX Runtime computes "
            "in fp32 on the CPU. Export the model in fp32."
        )
    return Input(*dims, grad=False)
