"""A JSON file whose lists grow, at a cost that does not depend on how long they already are."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass
class _List:
    """Where a list's items end, how many bytes they take, and the spaces that follow them."""

    end: int
    size: int = 0
    padding: int = 0


class GrowingText:
    """JSON text in memory. Each change returns the stretch of `content` that it touched."""

    def __init__(self, text: bytes, lists: Sequence[str]) -> None:
        """`lists` are the keys in `text` that hold empty lists, in the order that it has them."""
        self.content = bytearray(text)
        keys = {name: f'"{name}": ['.encode() for name in lists}
        self._lists = {name: _List(text.rindex(key) + len(key)) for name, key in keys.items()}

    def append(self, name: str, item: bytes) -> slice:
        own = self._lists[name]
        start = own.end
        separator = b",\n" if own.size else b"\n"
        text = separator + item
        own.end += len(text)
        own.size += len(text)
        if len(text) <= own.padding:
            own.padding -= len(text)
            self.content[start : own.end] = text
            return slice(start, own.end)
        # The later lists have to move. This list is padded by their size, which makes that so rare
        # that each byte added moves about one other.
        later = [other for other in self._lists.values() if other is not own and other.end > start]
        padding = sum(other.size for other in later)
        self.content[start : start + own.padding] = text + b" " * padding
        for other in later:
            other.end += len(text) + padding - own.padding
        own.padding = padding
        return slice(start, len(self.content))

    def replace_last(self, old: bytes, new: bytes) -> slice:
        """Replaces the last `old` in place, so `new` must be no longer."""
        start = self.content.rindex(old)
        self.content[start : start + len(old)] = new.ljust(len(old))
        return slice(start, start + len(old))


class GrowingFile:
    """A file that is whole at every moment, though only its changes are written.

    A write in place can be cut short, so there are two copies. The hidden spare is brought up to
    date and renamed over the file, and the copy that it displaces becomes the next spare.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._spare = path.with_name(f".{path.stem}.spare1")
        self._next_spare = path.with_name(f".{path.stem}.spare2")
        self._stale_in_file: list[slice] = []
        self._stale_in_spare: list[slice] = []

    def update(self, content: bytearray, changed: slice) -> None:
        """After an `OSError` the file is as it was, and the next update makes up for this one."""
        self._stale_in_file.append(changed)
        self._stale_in_spare.append(changed)
        if not self._spare.exists():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._stale_in_spare = [slice(0, len(content))]
            self._spare.touch()
        with self._spare.open("r+b") as spare:
            for stretch in self._stale_in_spare:
                spare.seek(stretch.start)
                spare.write(content[stretch])
        # With no file yet, or on a disk without hard links, the next spare is written whole.
        with suppress(OSError):
            os.link(self._path, self._next_spare)
        os.replace(self._spare, self._path)
        self._spare, self._next_spare = self._next_spare, self._spare
        self._stale_in_spare = self._stale_in_file
        self._stale_in_file = []

    def close(self) -> None:
        for spare in (self._spare, self._next_spare):
            with suppress(OSError):  # It is absent, or the disk has become read-only.
                spare.unlink()
