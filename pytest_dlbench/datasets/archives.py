"""MNIST and CIFAR, in the files that their makers, torchvision and Keras hand out."""

import gzip
import pickletools
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np

from pytest_dlbench.adapter import Array, Shape
from pytest_dlbench.datasets.data import (
    LARGEST_FILE,
    Data,
    Splits,
    Wanted,
    Where,
    below,
    existing,
    reading,
    same_or_flat,
    small_enough,
    standardised,
)
from pytest_dlbench.errors import DlbenchError

Pair = tuple[Array, Array]
_GREY, _COLOUR = (1, 28, 28), (3, 32, 32)
_PIXELS = 3 * 32 * 32


def _data(name: str, own: Shape, classes: int, read: Callable[[], Sequence[Pair]]) -> Data:
    @cache
    def pairs() -> Sequence[Pair]:
        found = [(images, labels.astype(np.int64).reshape(-1)) for images, labels in read()]
        for images, labels in found:
            if not len(labels) or images.size != len(labels) * np.prod(own):
                problem = f"{len(labels)} labels for images of shape {images.shape}"
            elif not 0 <= labels.min() <= labels.max() < classes:
                problem = f"labels from {labels.min()} to {labels.max()}"
            else:
                continue
            raise DlbenchError(f"These files are not {name}: they hold {problem}.")
        return [(images.reshape(-1, *own), labels) for images, labels in found]

    def load(wanted: Wanted) -> Splits:
        train, test = pairs()
        return standardised(train, test, lambda batch: batch.reshape(-1, *wanted.shape))

    return Data(name, "images", load, own, same_or_flat(own), classes)


def mnist(path: Where) -> Data:
    """The four IDX files, gzipped or not, or Keras's mnist.npz."""
    return _mnist_like("mnist", existing(path, "MNIST"))


def fashion_mnist(path: Where) -> Data:
    """The four IDX files, gzipped or not."""
    return _mnist_like("fashion_mnist", existing(path, "Fashion-MNIST"))


def _mnist_like(name: str, root: Path) -> Data:
    found = below(root, "train-images?idx3-ubyte*", "mnist.npz") if root.is_dir() else [root]
    # The two sets have the same file names, and often share a folder.
    worn = [p for p in found if any("fashion" in part.lower() for part in p.parts[-3:])]
    unworn = [path for path in found if path not in worn]
    plainly_mnist = [p for p in unworn if "mnist" in (part.lower() for part in p.parts[-3:])]
    found = unworn if name == "mnist" else worn or [p for p in unworn if p not in plainly_mnist]
    if not found:
        raise DlbenchError(
            f"{root} does not hold {name}. It needs train-images-idx3-ubyte and its three "
            "companions, gzipped or not, in a folder that is not named after the other set."
        )
    if found[0].suffix == ".npz":
        return _data(name, _GREY, 10, partial(_npz, found[0]))
    kinds = ("images?idx3", "labels?idx1")
    folder = found[0].parent
    files = [[_one(folder, f"{s}-{kind}-ubyte*") for kind in kinds] for s in ("train", "t10k")]
    return _data(name, _GREY, 10, lambda: [(_idx(x), _idx(y)) for x, y in files])


def _one(folder: Path, pattern: str) -> Path:
    if found := sorted(path for path in folder.glob(pattern) if path.is_file()):
        return found[0]
    missing = pattern.replace("?", "-").rstrip("*")
    raise DlbenchError(f"{folder} has no {missing}. Fetch the whole set again.")


def _npz(path: Path) -> list[Pair]:
    with reading(path, "Keras's mnist.npz"), np.load(small_enough(path), allow_pickle=False) as z:
        return [(z[f"x_{split}"], z[f"y_{split}"]) for split in ("train", "test")]


def _idx(path: Path) -> Array:
    opener = gzip.open if path.suffix == ".gz" else open
    with reading(path, "an IDX file"), opener(small_enough(path), "rb") as file:
        content = file.read(LARGEST_FILE)
        if content[:3] != b"\0\0\x08":
            raise ValueError("it does not start as one")
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def cifar10(path: Where) -> Data:
    """The extracted binary or Python version."""
    folder = _cifar_folder(existing(path, "CIFAR-10"), "data_batch_1")
    train = [_one(folder, f"data_batch_{number}*") for number in range(1, 6)]
    splits = train, [_one(folder, "test_batch*")]
    return _data("cifar10", _COLOUR, 10, lambda: [_batches(s, "labels", 1) for s in splits])


def cifar100(path: Where) -> Data:
    """The extracted binary or Python version, with its fine labels."""
    folder = _cifar_folder(existing(path, "CIFAR-100"), "train")
    splits = [_one(folder, "train*")], [_one(folder, "test*")]
    return _data("cifar100", _COLOUR, 100, lambda: [_batches(s, "fine_labels", 2) for s in splits])


def _cifar_folder(root: Path, first: str) -> Path:
    if found := below(root, first, f"{first}.bin"):
        return found[0].parent
    raise DlbenchError(f"{root} holds no {first} or {first}.bin. If it is a .tar.gz, extract it.")


def _batches(files: Sequence[Path], key: str, label_bytes: int) -> Pair:
    pairs = []
    for path in files:
        with reading(path, "a batch of CIFAR"):
            content = small_enough(path).read_bytes()
            if path.suffix == ".bin":
                rows = np.frombuffer(content, np.uint8).reshape(-1, label_bytes + _PIXELS)
                pairs.append((rows[:, label_bytes:], rows[:, label_bytes - 1]))
            else:
                pairs.append(_constants(content, key))
    images, labels = map(np.concatenate, zip(*pairs, strict=True))
    return images, labels


def _constants(content: bytes, key: str) -> Pair:
    """The Python version is a pickle, and loading one runs code. This only lists its constants.

    The pixels are its longest string, and the labels are the numbers that follow their key.
    """
    pixels, labels, under = b"", [], b""
    for opcode, value, _ in pickletools.genops(content):
        if isinstance(value, str | bytes | bytearray) and value != "latin1":  # A codec's name.
            under = value.encode("latin-1") if isinstance(value, str) else bytes(value)
            pixels = max(pixels, under, key=len)
        elif under == key.encode() and opcode.name.startswith(("BININT", "INT")):
            labels.append(value)
    return np.frombuffer(pixels, np.uint8).reshape(-1, _PIXELS), np.array(labels)
