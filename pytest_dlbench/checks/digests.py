"""Lets a test's later processes recognise the answers that an earlier one has checked.

Every process of a run has the same seed, and so the same values. Code that gives the very bits that
have passed is right. Any other bits prove nothing, and are checked. So a digest never fails a test.
"""

import hashlib
from collections.abc import Collection, Iterable, Mapping

from pytest_dlbench.adapter import Array

# Of hexadecimal digits. Two answers share 64 bits by chance once in 10^19.
_DIGEST_LENGTH = 16


def digest_of(label: str, arrays: Iterable[tuple[str, Array]]) -> str:
    """`label` says which call gave these named arrays."""
    hashed = hashlib.sha256(label.encode())
    for name, array in arrays:
        hashed.update(f"{name} {array.dtype} {array.shape}".encode())
        hashed.update(array.tobytes())
    return hashed.hexdigest()[:_DIGEST_LENGTH]


class AnswerDigests:
    """The digests of one test's answers, on one side of a gate.

    Attributes:
        are_kept: False where no other process will run the test. Nothing is then hashed.
        earlier: Those of the processes in which it has passed.
        own: This process's. They are handed on only if the test passes here too.
    """

    def __init__(self, earlier: Collection[str] | None = None) -> None:
        self.are_kept = earlier is not None
        self.earlier = frozenset(earlier or ())
        self.own: list[str] = []

    def recognise(self, label: str, tensors: Mapping[str, Array]) -> bool:
        """Whether an earlier process has passed with this answer. If not, it has to be checked."""
        if not self.are_kept:
            return False
        digest = digest_of(label, sorted(tensors.items()))
        self.add(digest)
        return digest in self.earlier

    def add(self, digest: str) -> None:
        if self.are_kept:
            self.own.append(digest)
