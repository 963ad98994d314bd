"""Data to train on. Nothing is downloaded, and no set stands in for another."""

import os
from collections.abc import Callable
from pathlib import Path

from pytest_dlbench.datasets.archives import cifar10, cifar100, fashion_mnist, mnist
from pytest_dlbench.datasets.data import Data, Split, Wanted
from pytest_dlbench.datasets.in_memory import arrays, digits, digits_on_demand, synthetic
from pytest_dlbench.datasets.pictures import image_folder, imagenet
from pytest_dlbench.datasets.text import ptb, pydoc
from pytest_dlbench.errors import DlbenchError, unknown

__all__ = [
    "Data",
    "Split",
    "Wanted",
    "arrays",
    "cifar10",
    "cifar100",
    "digits",
    "fashion_mnist",
    "image_folder",
    "imagenet",
    "mnist",
    "named",
    "ptb",
    "pydoc",
    "synthetic",
]

_AT_HAND: dict[str, Callable[[], Data]] = {
    "digits": digits_on_demand,
    "pydoc": pydoc,
    "synthetic": synthetic,
}
_ON_DISK: dict[str, Callable[[Path], Data]] = {
    fn.__name__: fn for fn in (mnist, fashion_mnist, cifar10, cifar100, ptb, image_folder, imagenet)
}


def needs_path(text: str) -> bool:
    """Whether `text` is the bare name of a data set that is read from disk."""
    return text in _ON_DISK


def named(text: str, folder: Path = Path()) -> Data:
    """The data set that `--dl-data` means by `text`, such as "digits" or "mnist=PATH".

    A relative path starts in `folder`. Without the extra `digits`, that set can still be named,
    and a benchmark that trains on it is skipped.
    """
    given, _, path = text.partition("=")
    name = given.strip().lower().replace("cifar-", "cifar").replace("-", "_")
    if name in _AT_HAND:
        if path:
            raise DlbenchError(f"The data set {name} takes no path. Give its name alone.")
        return _AT_HAND[name]()
    if name not in _ON_DISK:
        known = unknown("data set", given, [*_AT_HAND, *_ON_DISK])
        raise DlbenchError(f"{known} One that is on disk is given as NAME=PATH.")
    if not path:
        raise DlbenchError(f"Nothing is downloaded, so say where {name} is: {name}=PATH.")
    return _ON_DISK[name](folder / os.path.expanduser(path))
