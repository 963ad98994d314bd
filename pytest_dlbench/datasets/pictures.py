"""Pictures that are decoded as they are needed: scaled, and cropped to their centre."""

import io
import struct
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from pytest_dlbench.adapter import Array, Shape
from pytest_dlbench.datasets.data import (
    Data,
    Split,
    Splits,
    UserPath,
    Wanted,
    existing,
    find_files,
    reading,
)
from pytest_dlbench.errors import DlbenchError

_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp"}
_USUAL_SHAPE = (3, 224, 224)
_MEAN, _SPREAD = 115.0, 58.0  # ImageNet's, over all channels.
_IMAGENET_CLASSES = 1000
_FEATURES = (b"image/encoded", b"image/class/label")
# A record's length, and the checksum of that. The record's own checksum follows the record.
_HEADER, _FOOTER = struct.Struct("<QI"), 4


class _Record(NamedTuple):
    """Where a record lies in a TFRecord file, in bytes."""

    file: Path
    start: int
    length: int


def _require_modules(*modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise DlbenchError('Reading pictures needs `pip install "pytest-dlbench[pictures]"`.')


def _fits(shape: Shape) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3)


def _decoded(source: Path | IO[bytes], shape: Shape) -> Array:
    from PIL import Image, ImageOps

    channels, height, width = shape
    with Image.open(source) as opened:
        if opened.mode == "F":
            raise ValueError("its pixels are floats, whose range is not known")
        image: Image.Image = opened
        if opened.mode.startswith("I"):  # Converting 16 bits would clip them to white.
            image = Image.fromarray((np.asarray(opened) >> 8).astype(np.uint8))
        image = ImageOps.fit(image.convert("RGB" if channels == 3 else "L"), (width, height))
    pixels = np.asarray(image, np.float32).reshape(height, width, channels).transpose(2, 0, 1)
    return (pixels - _MEAN) / _SPREAD


def _split(size: int, read_one: Callable[[int], tuple[Array, int]], labels: Array | None) -> Split:
    def read(indices: Array) -> tuple[Array, Array]:
        images, found = zip(*map(read_one, indices), strict=True)
        return np.stack(images), np.array(found, np.int64)

    return Split(size, read, labels, slow=True)


def image_folder(path: UserPath) -> Data:
    """Pictures in a folder for each class, under `train` and `val` or `test` if there are such.

    If there are not, every tenth picture is kept for testing.
    """
    _require_modules("PIL")
    root = existing(path, "a folder of pictures for each class")
    train, test = _train_and_test_folders(root)
    classes = [folder.name for folder in _folders(train)]
    if len(classes) < 2:
        raise DlbenchError(f"{train} needs a folder of pictures for each of two or more classes.")

    @cache
    def listed() -> Sequence[list[tuple[Path, int]]]:
        every = _labelled(train, classes)
        if test:
            return every, _labelled(test, classes)
        return [item for index, item in enumerate(every) if index % 10 != 9], every[9::10]

    def load(wanted: Wanted) -> Splits:
        def split(items: list[tuple[Path, int]]) -> Split:
            def read_one(index: int) -> tuple[Array, int]:
                file, label = items[index]
                with reading(file, "a picture"):
                    return _decoded(file, wanted.shape), label

            return _split(len(items), read_one, np.array([label for _, label in items]))

        train_items, test_items = listed()
        return split(train_items), (split(test_items) if test_items else None)

    return Data("image_folder", "images", load, _USUAL_SHAPE, _fits, len(classes))


def _train_and_test_folders(root: Path) -> tuple[Path, Path | None]:
    folders = {folder.name.lower(): folder for folder in _folders(root)}
    if "train" not in folders:
        return root, None
    tests = (folders[name] for name in ("val", "valid", "validation", "test") if name in folders)
    return folders["train"], next(tests, None)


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


def imagenet(path: UserPath) -> Data:
    """ImageNet, from TFRecord shards called train-* and validation-*.

    Each record needs the features image/encoded and image/class/label.
    """
    _require_modules("PIL", "google", "google.protobuf")
    root = existing(path, "ImageNet's TFRecord shards")
    shards = [
        [file for file in find_files(root, f"{part}-*") if file.suffix not in (".idx", ".index")]
        for part in ("train", "validation")
    ]
    if not shards[0]:
        raise DlbenchError(f"{root} has no shard with a name like train-00000-of-01024.")

    @cache
    def indexed() -> list[list[_Record]]:
        return [[record for file in files for record in _records(file)] for files in shards]

    def load(wanted: Wanted) -> Splits:
        def split(records: list[_Record]) -> Split:
            def read_one(index: int) -> tuple[Array, int]:
                file, start, length = records[index]
                with reading(file, "a shard of ImageNet"), file.open("rb") as opened:
                    opened.seek(start)
                    picture, label = _example(opened.read(length))
                    if not 0 <= label <= _IMAGENET_CLASSES:
                        raise ValueError(f"it has the label {label}")
                    # Some converters count from 1 and some from 0. Either way all stay distinct.
                    return _decoded(io.BytesIO(picture), wanted.shape), label % _IMAGENET_CLASSES

            return _split(len(records), read_one, None)

        train, test = indexed()
        return split(train), (split(test) if test else None)

    return Data("imagenet", "images", load, _USUAL_SHAPE, _fits, _IMAGENET_CLASSES)


def _records(file: Path) -> list[_Record]:
    """An index of the file, so that its records can be read in any order."""
    found: list[_Record] = []
    size = file.stat().st_size
    at = 0
    with reading(file, "a TFRecord file"), file.open("rb", buffering=0) as opened:
        while at < size or not found:
            opened.seek(at)
            length, _ = _HEADER.unpack(opened.read(_HEADER.size))
            found.append(_Record(file, at + _HEADER.size, length))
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
    if isinstance(label, bytes):
        # A packed list of one number is that number's field, less its tag.
        label = wrappers_pb2.Int64Value.FromString(b"\x08" + label).value
    return picture, label
