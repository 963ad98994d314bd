"""Pictures that are decoded as they are needed: scaled, and cropped to their centre."""

import io
import struct
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import numpy as np

from pytest_dlbench.adapter import Array, Shape
from pytest_dlbench.datasets.data import (
    Data,
    Split,
    Splits,
    Wanted,
    Where,
    below,
    existing,
    reading,
)
from pytest_dlbench.errors import DlbenchError

_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp"}
_USUAL = (3, 224, 224)
_MEAN, _SPREAD = 115.0, 58.0  # ImageNet's, over all channels.
_IMAGENET = 1000
_FEATURES = (b"image/encoded", b"image/class/label")
# A record's length, and the checksum of that. The record's own checksum follows the record.
_HEADER, _FOOTER = struct.Struct("<QI"), 4


def _require(*modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise DlbenchError('Reading pictures needs `pip install "pytest-dlbench[pictures]"`.')


def _fits(shape: Shape) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3)


def _decoded(source: Path | IO[bytes], shape: Shape) -> Array:
    from PIL import Image, ImageOps

    channels, height, width = shape
    with Image.open(source) as opened:
        deep = opened.mode.startswith("I")  # Converting 16 bits would clip them to white.
        eight = Image.fromarray((np.asarray(opened) >> 8).astype(np.uint8)) if deep else opened
        if opened.mode == "F":
            raise ValueError("its pixels are floats, whose range is not known")
        image = ImageOps.fit(eight.convert("RGB" if channels == 3 else "L"), (width, height))
    pixels = np.asarray(image, np.float32).reshape(height, width, channels).transpose(2, 0, 1)
    return (pixels - _MEAN) / _SPREAD


def _split(size: int, one: Callable[[int], tuple[Array, int]], labels: Array | None) -> Split:
    def read(indices: Array) -> tuple[Array, Array]:
        images, found = zip(*map(one, indices), strict=True)
        return np.stack(images), np.array(found, np.int64)

    return Split(size, read, labels, slow=True)


def image_folder(path: Where) -> Data:
    """A folder of pictures for each class, under `train` and `val` or `test` if there are such.

    If there are not, every tenth picture is kept for testing.
    """
    _require("PIL")
    root = existing(path, "a folder of pictures for each class")
    parts = {folder.name.lower(): folder for folder in _folders(root)}
    train = parts.get("train", root)
    others = (parts[name] for name in ("val", "valid", "validation", "test") if name in parts)
    test = next(others, None) if "train" in parts else None
    classes = [folder.name for folder in _folders(train)]
    if len(classes) < 2:
        raise DlbenchError(f"{train} needs a folder of pictures for each of two or more classes.")

    @cache
    def listed() -> Sequence[list[tuple[Path, int]]]:
        every = _labelled(train, classes)
        rest = [item for index, item in enumerate(every) if index % 10 != 9]
        return (every, _labelled(test, classes)) if test else (rest, every[9::10])

    def load(wanted: Wanted) -> Splits:
        def split(items: list[tuple[Path, int]]) -> Split:
            def one(index: int) -> tuple[Array, int]:
                file, label = items[index]
                with reading(file, "a picture"):
                    return _decoded(file, wanted.shape), label

            return _split(len(items), one, np.array([label for _, label in items]))

        first, second = listed()
        return split(first), split(second) if second else None

    return Data("image_folder", "images", load, _USUAL, _fits, len(classes))


def _folders(root: Path) -> list[Path]:
    return sorted(p for p in root.glob("*") if p.is_dir() and not p.name.startswith((".", "__")))


def _labelled(root: Path, classes: Sequence[str]) -> list[tuple[Path, int]]:
    items = []
    for folder in _folders(root):
        if folder.name not in classes:
            raise DlbenchError(f"{folder} is not one of the classes that the training set has.")
        files = (p for p in sorted(folder.rglob("[!.]*")) if p.suffix.lower() in _SUFFIXES)
        label = classes.index(folder.name)
        items += [(file, label) for file in files]
    if not items:
        raise DlbenchError(f"{root} has no pictures in a folder for each class.")
    return items


def imagenet(path: Where) -> Data:
    """TFRecord shards called train-* and validation-*, with image/encoded and image/class/label."""
    _require("PIL", "google", "google.protobuf")
    root = existing(path, "ImageNet's TFRecord shards")
    shards = [
        [file for file in below(root, f"{part}-*") if file.suffix not in (".idx", ".index")]
        for part in ("train", "validation")
    ]
    if not shards[0]:
        raise DlbenchError(f"{root} has no shard with a name like train-00000-of-01024.")
    places = cache(lambda: [[p for file in files for p in _records(file)] for files in shards])

    def load(wanted: Wanted) -> Splits:
        def split(records: list[tuple[Path, int, int]]) -> Split:
            def one(index: int) -> tuple[Array, int]:
                file, start, length = records[index]
                with reading(file, "a shard of ImageNet"), file.open("rb") as opened:
                    opened.seek(start)
                    picture, label = _example(opened.read(length))
                    if not 0 <= label <= _IMAGENET:
                        raise ValueError(f"it has the label {label}")
                    # Some converters count from 1 and some from 0. Either way all stay distinct.
                    return _decoded(io.BytesIO(picture), wanted.shape), label % _IMAGENET

            return _split(len(records), one, None)

        train, test = places()
        return split(train), split(test) if test else None

    return Data("imagenet", "images", load, _USUAL, _fits, _IMAGENET)


def _records(file: Path) -> list[tuple[Path, int, int]]:
    """Where each one starts, and its length, so that they can be read in any order."""
    found, size, at = list[tuple[Path, int, int]](), file.stat().st_size, 0
    with reading(file, "a TFRecord file"), file.open("rb", buffering=0) as opened:
        while at < size or not found:
            opened.seek(at)
            length, _ = _HEADER.unpack(opened.read(_HEADER.size))
            found.append((file, at + _HEADER.size, length))
            at += _HEADER.size + length + _FOOTER
        if at > size:
            raise ValueError("its last record is cut short")
    return found


def _example(record: bytes) -> tuple[bytes, int]:
    """A tf.train.Example's picture and label, by field number, so that TensorFlow is not needed.

    The other packages that have its schema cannot be imported beside TensorFlow.
    """
    from google.protobuf import empty_pb2, unknown_fields, wrappers_pb2

    def fields(message: bytes) -> list[Any]:
        found = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
        return [field.data for field in sorted(found, key=lambda field: field.field_number)]

    features = dict(map(fields, fields(*fields(record))))
    [picture], [label] = (fields(*fields(features[key])) for key in _FEATURES)
    # A packed list of one number is that number's field, less its tag.
    packed = isinstance(label, bytes)
    return picture, wrappers_pb2.Int64Value.FromString(b"\x08" + label).value if packed else label
