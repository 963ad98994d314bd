"""Opens a user's .onnx file. The runtime decides whether it is valid, and not ONNX's checker."""

import math
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from pytest_dlbench.adapter import ModelFile, Shape
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.frameworks.onnxruntime import sessions
from pytest_dlbench.frameworks.onnxruntime.feeds import Feeds, dtype_of, is_supported
from pytest_dlbench.frameworks.onnxruntime.reference import FileReference, with_outputs
from pytest_dlbench.inputs import Dim

_GIT_LFS_POINTER = b"version https://git-lfs"
_FLOATS = (onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)


class FileSession(sessions.OnnxSession):
    """Says why the runtime does not load the file, or does not run it."""

    def __init__(self, model: bytes | str, path: Path, folder: Path, feeds: Feeds) -> None:
        super().__init__(model, folder, feeds.fixed)
        self._name = path.name
        self._advice = feeds.advice

    def loading_error(self, error: Exception) -> Exception:
        cause = sessions.quote(error)
        advice = "Export it again, with operators and an opset that this release has."
        if "locale" in cause:
            advice = "Install the locale that it names."
        return DlbenchError(f"{sessions.RUNTIME} cannot load {self._name}: {cause}.\n{advice}")

    def running_error(self, error: Exception) -> Exception:
        return DlbenchError(
            f"{sessions.RUNTIME} loads {self._name}, but fails on the inputs that it was given: "
            f"{sessions.quote(error)}.\n{self._advice}"
        )


def open_model(path: Path, batch: Dim, sample: Shape | None) -> ModelFile:
    """Its floating-point constants count as its parameters."""
    model = _read(path)
    _require_external_data(path, model.graph)
    folder = _follow_links(path, model.graph)
    _require_readable_outputs(path, model.graph)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    feeds = Feeds(path, model.graph, batch, sample)
    reference = FileReference(path, folder, model, feeds)
    timed: bytes | str = str(path)
    if reference.extra_outputs:
        timed = with_outputs(model, reference.extra_outputs).SerializeToString()
    floats = (tensor for tensor in model.graph.initializer if tensor.data_type in _FLOATS)
    parameters = sum(math.prod(tensor.dims) for tensor in floats)
    output_dtype = _output_dtype(model.graph)
    if output_dtype:
        reference.notes.append(f"the file returns {output_dtype}, although the test's id says fp32")
    session = FileSession(timed, path, folder, feeds)
    return ModelFile(session, list(feeds.arguments.values()), reference, parameters, output_dtype)


def _read(path: Path) -> Any:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise DlbenchError(f"{path} cannot be read: {error.strerror}.") from None
    except DecodeError:
        model = onnx.ModelProto()
    if model.graph.output:
        return model
    with path.open("rb") as file:
        start = file.read(len(_GIT_LFS_POINTER))
    if start == _GIT_LFS_POINTER:
        raise DlbenchError(f"{path} is only a Git LFS pointer to a model. Run `git lfs pull`.")
    cause = "it is cut short, or in another format" if start else "it is empty"
    if model.HasField("graph"):
        cause = "its graph has no output"
    raise DlbenchError(f"{path} is not a valid ONNX model: {cause}. Download or export it again.")


def _require_external_data(path: Path, graph: Any) -> None:
    for tensor in filter(onnx.external_data_helper.uses_external_data, graph.initializer):
        info = onnx.external_data_helper.ExternalDataInfo(tensor)
        data = path.parent / info.location
        if not data.is_file() or data.stat().st_size < (info.offset or 0) + (info.length or 0):
            raise DlbenchError(
                f"{path.name} keeps its weights in {data}, which is "
                f"{'cut short' if data.is_file() else 'missing'}. Copy or download that file too."
            )


def _follow_links(path: Path, graph: Any) -> Path:
    """Returns the folder that the graph's external data is named from, and may rename that data.

    In Hugging Face's cache, a file and its data are links into one folder. The runtime accepts that
    when it is given the path, but a changed copy of the model has to name the real files.
    """
    entries = [e for t in graph.initializer for e in t.external_data if e.key == "location"]
    files = [(path.parent / entry.value).resolve() for entry in entries]
    folder = path.resolve().parent
    if not all(file.is_relative_to(folder) for file in files):
        return path.parent
    for entry, file in zip(entries, files, strict=True):
        entry.value = str(file.relative_to(folder))
    return folder


def _require_readable_outputs(path: Path, graph: Any) -> None:
    for value in graph.output:
        dtype = dtype_of(value)
        if dtype is not None and not is_supported(dtype):
            raise DlbenchError(
                f"{path.name} returns {value.name} as {dtype}, which dlbench cannot read from "
                "ONNX Runtime. Export it with a Cast to float at its end."
            )


def _output_dtype(graph: Any) -> str | None:
    dtypes = {str(dtype_of(value)) for value in graph.output}
    if "float16" in dtypes:
        return "fp16"
    return "fp64" if "float64" in dtypes else None
