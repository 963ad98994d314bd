"""What a data set is, and what the readers of users' files share."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from pytest_dlbench.adapter import Array, Shape
from pytest_dlbench.errors import DlbenchError

UserPath = str | os.PathLike[str]
# In bytes, for a set that is read whole into memory.
LARGEST_FILE = 2_000_000_000


@dataclass(frozen=True)
class Split:
    """The samples for training, or those for testing.

    Attributes:
        size: How many there are.
        read: Given indices, it returns those samples and their labels.
        labels: Every sample's, if each has just one and they are known without reading it all.
        slow: Whether `read` decodes files, and so is worth doing ahead in other threads.
    """

    size: int
    read: Callable[[Array], tuple[Array, Array]]
    labels: Array | None = None
    slow: bool = False


Splits = tuple[Split, Split | None]


@dataclass(frozen=True)
class Wanted:
    """What a model takes and gives.

    Attributes:
        shape: That of one sample. Images have their channels first.
        tokens: Whether a sample is a sequence of tokens.
        outputs: How many classes, or words, it tells apart.
    """

    shape: Shape
    tokens: bool
    outputs: int


@dataclass(frozen=True)
class Data:
    """A data set. Its samples are made to suit the network, which is never changed to suit them.

    Attributes:
        load: Gives the split for training, and the one for testing if there is one.
        shape: That of a sample, for a model that states none.
        fits: Whether it can give samples of a shape.
        classes: The outputs that a model needs. Text makes do with any number.
        vocabulary: If its samples are tokens, how many there are, for a model that does not say.
    """

    name: str
    kind: Literal["images", "tokens", "arrays", "synthetic"]
    load: Callable[[Wanted], Splits] = field(repr=False)
    shape: Shape | None
    fits: Callable[[Shape], bool] = field(repr=False)
    classes: int | None
    vocabulary: int | None = None

    def __str__(self) -> str:
        return self.name

    def suits(self, shape: Shape, tokens: bool) -> bool:
        """Whether a model whose samples have this shape, and are or are not tokens, can take it."""
        return (self.kind == "synthetic" or tokens == bool(self.vocabulary)) and self.fits(shape)


def same_or_flat(own: Shape) -> Callable[[Shape], bool]:
    return lambda shape: tuple(shape) in (own, (math.prod(own),))


def standardised(
    train: tuple[Array, Array], test: tuple[Array, Array], shaped: Callable[[Array], Array]
) -> Splits:
    """Pixels with the training set's mean and spread taken out, batch by batch."""
    some = train[0][:: max(len(train[0]) // 5000, 1)]
    mean = np.float32(some.mean())
    spread = np.float32(some.std() or 1.0)

    def split(images: Array, labels: Array) -> Split:
        def read(indices: Array) -> tuple[Array, Array]:
            return shaped((images[indices].astype(np.float32) - mean) / spread), labels[indices]

        return Split(len(labels), read, labels)

    return split(*train), split(*test)


def existing(path: UserPath, name: str) -> Path:
    if not Path(path).exists():
        raise DlbenchError(f"There is no {path}. Give the folder that holds {name}.")
    return Path(path)


def find_files(root: Path, *patterns: str) -> list[Path]:
    """Files in `root`, or up to two folders down, where downloads usually put them."""
    found = (root.glob("*/" * depth + pattern) for depth in range(3) for pattern in patterns)
    return sorted({path for paths in found for path in paths if path.is_file()})


@contextmanager
def reading(path: Path, what: str) -> Iterator[None]:
    """Turns whatever parsing a user's file raises into an error that names the file."""
    try:
        yield
    except (DlbenchError, MemoryError):
        raise
    except Exception as error:
        raise DlbenchError(
            f"{path} is damaged, or is not {what} ({error or type(error).__name__}). "
            "Fetch it again, or give another path."
        ) from None


def small_enough(path: Path) -> Path:
    if path.stat().st_size > LARGEST_FILE:
        raise DlbenchError(f"{path} is over 2 GB, which is more than is read into memory.")
    return path
