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
    UserPath,
    Wanted,
    existing,
    find_files,
    reading,
    same_or_flat,
    small_enough,
    standardised,
)
from pytest_dlbench.errors import DlbenchError

# Images and their labels.
Pair = tuple[Array, Array]
_GREY, _COLOUR = (1, 28, 28), (3, 32, 32)
_PIXELS = 3 * 32 * 32


def _data(name: str, own: Shape, classes: int, read: Callable[[], Sequence[Pair]]) -> Data:
    """`own` is the shape of an image, and `read` gives the training pair and the test pair."""

    def checked(images: Array, labels: Array) -> Pair:
        labels = labels.astype(np.int64).reshape(-1)
        if not len(labels) or images.size != len(labels) * np.prod(own):
            problem = f"{len(labels)} labels for images of shape {images.shape}"
        elif not 0 <= labels.min() <= labels.max() < classes:
            problem = f"labels from {labels.min()} to {labels.max()}"
        else:
            return images.reshape(-1, *own), labels
        raise DlbenchError(f"These files are not {name}: they hold {problem}.")

    @cache
    def pairs() -> Sequence[Pair]:
        return [checked(images, labels) for images, labels in read()]

    def load(wanted: Wanted) -> Splits:
        train, test = pairs()
        return standardised(train, test, lambda batch: batch.reshape(-1, *wanted.shape))

    return Data(name, "images", load, own, same_or_flat(own), classes)


def mnist(path: UserPath) -> Data:
    """MNIST, from the four IDX files, gzipped or not, or from Keras's mnist.npz."""
    root = existing(path, "MNIST")
    files = [file for file in _training_images(root) if not _is_named_fashion(file)]
    return _mnist_like("mnist", root, files)


def fashion_mnist(path: UserPath) -> Data:
    """Fashion-MNIST, from the four IDX files, gzipped or not."""
    root = existing(path, "Fashion-MNIST")
    files = _training_images(root)
    named_fashion = [file for file in files if _is_named_fashion(file)]
    not_named_mnist = [file for file in files if "mnist" not in _last_names(file)]
    return _mnist_like("fashion_mnist", root, named_fashion or not_named_mnist)


def _training_images(root: Path) -> list[Path]:
    return find_files(root, "train-images?idx3-ubyte*", "mnist.npz") if root.is_dir() else [root]


def _last_names(file: Path) -> list[str]:
    """The two sets have the same file names, so only their folders tell them apart."""
    return [name.lower() for name in file.parts[-3:]]


def _is_named_fashion(file: Path) -> bool:
    return any("fashion" in name for name in _last_names(file))


def _mnist_like(name: str, root: Path, training_images: Sequence[Path]) -> Data:
    if not training_images:
        raise DlbenchError(
            f"{root} does not hold {name}. It needs train-images-idx3-ubyte and its three "
            "companions, gzipped or not, in a folder that is not named after the other set."
        )
    first = training_images[0]
    if first.suffix == ".npz":
        return _data(name, _GREY, 10, partial(_npz, first))
    files = [
        (
            _file_matching(first.parent, f"{split}-images?idx3-ubyte*"),
            _file_matching(first.parent, f"{split}-labels?idx1-ubyte*"),
        )
        for split in ("train", "t10k")
    ]
    return _data(
        name, _GREY, 10, lambda: [(_idx(images), _idx(labels)) for images, labels in files]
    )


def _file_matching(folder: Path, pattern: str) -> Path:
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


def cifar10(path: UserPath) -> Data:
    """CIFAR-10, from the extracted binary or Python version."""
    folder = _cifar_folder(existing(path, "CIFAR-10"), "data_batch_1")
    train = [_file_matching(folder, f"data_batch_{number}*") for number in range(1, 6)]
    splits = train, [_file_matching(folder, "test_batch*")]
    return _data("cifar10", _COLOUR, 10, lambda: [_batches(s, "labels", 1) for s in splits])


def cifar100(path: UserPath) -> Data:
    """CIFAR-100 with its fine labels, from the extracted binary or Python version."""
    folder = _cifar_folder(existing(path, "CIFAR-100"), "train")
    splits = [_file_matching(folder, "train*")], [_file_matching(folder, "test*")]
    return _data("cifar100", _COLOUR, 100, lambda: [_batches(s, "fine_labels", 2) for s in splits])


def _cifar_folder(root: Path, first: str) -> Path:
    if found := find_files(root, first, f"{first}.bin"):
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
                pairs.append(_pickled_batch(content, key))
    images, labels = map(np.concatenate, zip(*pairs, strict=True))
    return images, labels


def _pickled_batch(content: bytes, key: str) -> Pair:
    """The Python version is a pickle, and loading one runs code. This only lists its constants.

    The pixels are its longest string, and the labels are the numbers that follow their key.
    """
    pixels = last_string = b""
    labels = []
    for opcode, value, _ in pickletools.genops(content):
        if isinstance(value, str | bytes | bytearray) and value != "latin1":  # A codec's name.
            last_string = value.encode("latin-1") if isinstance(value, str) else bytes(value)
            pixels = max(pixels, last_string, key=len)
        elif last_string == key.encode() and opcode.name.startswith(("BININT", "INT")):
            labels.append(value)
    return np.frombuffer(pixels, np.uint8).reshape(-1, _PIXELS), np.array(labels)
