"""Text, as sequences of words in which each word's label is the next."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from pytest_dlbench.datasets.data import (
    Data,
    Split,
    Splits,
    UserPath,
    Wanted,
    existing,
    find_files,
    reading,
    small_enough,
)
from pytest_dlbench.errors import DlbenchError

_VOCABULARY, _STEPS = 10_000, 32


def _data(name: str, read: Callable[[], Sequence[list[str]]]) -> Data:
    texts = cache(read)

    def load(wanted: Wanted) -> Splits:
        """Words are numbered by frequency. The last number stands for all that are rarer."""
        [steps] = wanted.shape
        outputs = wanted.outputs
        train, test = texts()
        ranks = {word: rank for rank, (word, _) in enumerate(Counter(train).most_common(outputs))}

        def split(words: list[str]) -> Split:
            if len(words) <= steps:
                raise DlbenchError(f"{name} has {len(words)} words, too few for {steps} steps.")
            tokens = np.array([ranks.get(word, outputs - 1) for word in words], np.int64)
            count = (len(tokens) - 1) // steps
            x, y = (tokens[at : at + count * steps].reshape(count, steps) for at in (0, 1))
            return Split(count, lambda indices: (x[indices], y[indices]))

        return split(train), split(test)

    return Data(name, "tokens", load, (_STEPS,), lambda shape: len(shape) == 1, None, _VOCABULARY)


def ptb(path: UserPath) -> Data:
    """Penn Treebank as Mikolov prepared it: ptb.train.txt, and ptb.test.txt or ptb.valid.txt."""
    root = existing(path, "ptb.train.txt")
    if not root.is_dir():
        root = root.parent
    train, test, valid = (
        find_files(root, f"ptb.{part}.txt") for part in ("train", "test", "valid")
    )
    if not (train and (test or valid)):
        raise DlbenchError(f"{root} needs ptb.train.txt, and ptb.test.txt or ptb.valid.txt.")

    def read() -> list[list[str]]:
        texts = []
        for file in train[0], (test or valid)[0]:
            with reading(file, "UTF-8 text"):
                lines = small_enough(file).read_text(encoding="utf-8-sig").splitlines()
            texts.append([w for line in lines if line.strip() for w in (*line.split(), "<eos>")])
        return texts

    return _data("ptb", read)


def pydoc() -> Data:
    """The help texts that come with Python, which differ a little between its releases."""

    def read() -> list[list[str]]:
        from pydoc_data.topics import topics

        # Topics share paragraphs, which must not be in both splits.
        every = (part for name in sorted(topics) for part in topics[name].lower().split("\n\n"))
        paragraphs = dict.fromkeys(tuple(re.findall(r"\w+|[.,:;()]", part)) for part in every)
        train: list[str] = []
        test: list[str] = []
        for index, words in enumerate(paragraphs):
            split = test if index % 10 == 0 else train
            split.extend(words)
        return [train, test]

    return _data("pydoc", read)
