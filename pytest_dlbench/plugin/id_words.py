"""The words that test ids are made of, such as "torch" or "cuda0", and the axis of each."""

import re
from collections.abc import Collection

from pytest_dlbench import frameworks
from pytest_dlbench.errors import unknown
from pytest_dlbench.settings import MODES, PHASES, PRECISIONS

_DEVICE = re.compile(r"cpu|cuda\d*")
_FIXED_WORDS = {"precision": PRECISIONS, "phase": PHASES, "mode": MODES}


def known(axis: str) -> Collection[str]:
    """The words of any axis but "device", whose words have no limit."""
    if axis == "model":
        from pytest_dlbench.zoo import MODELS

        return MODELS
    if axis == "framework":
        return frameworks.known()
    return _FIXED_WORDS[axis]


def axis_of(word: str) -> str:
    """A word that belongs to no other axis is taken for a model's name."""
    if _DEVICE.fullmatch(word):
        return "device"
    for axis in ("framework", *_FIXED_WORDS):
        if word in known(axis):
            return axis
    return "model"


def require_known(axis: str, word: object) -> None:
    if axis == "device":
        if not (isinstance(word, str) and _DEVICE.fullmatch(word)):
            raise unknown(axis, word, ["cpu", "cuda", "cuda0", "cuda1"])
    elif word not in known(axis):
        raise unknown(axis, word, known(axis))


def is_among(word: str | None, names: Collection[str]) -> bool:
    """Whether `names` has the word. "cuda" stands for every GPU."""
    return word in names or (str(word).startswith("cuda") and "cuda" in names)


def device_kind(device: str) -> str:
    """The device without its number: "cuda" for "cuda1"."""
    return device.rstrip("0123456789")
