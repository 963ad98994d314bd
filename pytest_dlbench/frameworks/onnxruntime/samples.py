"""Values for a file's inputs, which the user has saved beside it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from pytest_dlbench.errors import DlbenchError

# Where ONNX's model zoo and ONNX Runtime's own tools keep them.
_TEST_DATA = "test_data_set_0"


def _archive(path: Path) -> Path:
    return path.with_suffix(".inputs.npz")


def advice(path: Path, names: Sequence[str]) -> str:
    """How to give values to these inputs."""
    if not names:
        return "Export it with an input."
    name = names[0]
    example = f"{name}=..." if name.isidentifier() else f"**{{{name!r}: ...}}"
    more = ", ..." if len(names) > 1 else ""
    return (
        f"Save real values for {', '.join(names[:4])}{' and the rest' if names[4:] else ''} beside "
        f"the file: numpy.savez({_archive(path).name!r}, {example}{more})."
    )


def read(path: Path, inputs: Sequence[Any]) -> tuple[dict[str, Any], str]:
    """The saved values by their inputs' names, and the name of where they were found."""
    source = _archive(path)
    try:
        if source.is_file():
            with np.load(source, allow_pickle=False) as archive:
                values = dict(archive)
        elif len(list(path.parent.glob("*.onnx"))) == 1:
            source = path.parent / _TEST_DATA
            values = _test_data(source, inputs)
        else:
            values = {}
    except (OSError, ValueError, TypeError, EOFError, BadZipFile, DecodeError) as error:
        raise DlbenchError(
            f"{source} cannot be read as arrays of numbers or strings ({error}). Save it again."
        ) from None
    names = [value.name for value in inputs]
    if unknown := values.keys() - set(names):
        raise DlbenchError(
            f"{source.name} holds {min(unknown)}, which is no input of {path.name}. "
            f"Name each array after one of: {', '.join(names)}."
        )
    return values, source.name


def _test_data(folder: Path, inputs: Sequence[Any]) -> dict[str, Any]:
    values = {}
    names = {value.name for value in inputs}
    for index, value in enumerate(inputs):
        file = folder / f"input_{index}.pb"
        if not file.is_file():
            continue
        if value.type.HasField("tensor_type"):
            tensor = onnx.load_tensor(file)
            name = tensor.name if tensor.name in names else value.name
            values[name] = onnx.numpy_helper.to_array(tensor, str(folder))
        elif value.type.HasField("sequence_type"):
            sequence = onnx.SequenceProto.FromString(file.read_bytes())
            values[value.name] = onnx.numpy_helper.to_list(sequence)
    return values
