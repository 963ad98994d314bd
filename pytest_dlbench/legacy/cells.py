"""Parsers for the values that both formats of sweep file share. Each raises `ValueError`."""

import math
import re
from collections.abc import Callable, Sequence

from pytest_dlbench.legacy.rows import CPU

_KINDS = ("fc", "cnn", "rnn")
_NAME = re.compile(r"\w[\w.+-]*", re.ASCII)
_LARGEST = 10**9


def _shown(text: str) -> str:
    return repr(text[:40]) if text else "an empty cell"


def whole(least: int, also: int | None = None) -> Callable[[str], int]:
    """A parser for whole numbers from `least` up, and for `also`."""

    def parse(text: str) -> int:
        if re.fullmatch(r"[1-9]\d{0,2}([.,]\d{3})+", text):
            raise ValueError(f"{text!r} could be thousands or decimals. Write it with no separator")
        plain = re.fullmatch(r"([-+]?\d{1,12})([.,]0*)?", text, re.ASCII)
        if not plain or not (least <= int(plain[1]) <= _LARGEST or int(plain[1]) == also):
            other = f", or {also}" if also is not None else ""
            raise ValueError(f"expected a whole number from {least} up{other}, not {_shown(text)}")
        return int(plain[1])

    return parse


def rate(text: str) -> float:
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError(f"expected a positive number such as 0.01, not {_shown(text)}")
    return number


def switch(text: str) -> bool:
    word = re.sub(r"[.,]0*$", "", text.lower())
    if word not in ("0", "1", "false", "true", "no", "yes"):
        raise ValueError(f"expected 0 or 1, not {_shown(text)}")
    return word in ("1", "true", "yes")


def name(text: str) -> str:
    """A name is strict, since it becomes part of a path and of a command."""
    if not _NAME.fullmatch(text):
        raise ValueError(f"expected a name of letters, digits, _ . + and -, not {_shown(text)}")
    return text.lower()


def kind(text: str) -> str:
    word = "fc" if text.lower() == "fcn" else text.lower()
    if word not in _KINDS:
        raise ValueError(f"expected {', '.join(_KINDS[:-1])} or {_KINDS[-1]}, not {_shown(text)}")
    return word


def devices(text: str) -> tuple[int, ...]:
    # A spreadsheet may write 0 as "0,00" or "0,0", which cannot be a list: no card is in one twice.
    parts = [text] if re.fullmatch(r"-?\d+,00+|0,0", text) else re.split(r"\s*[;,]\s*", text)
    found = tuple(CPU if part.lower() == "cpu" else whole(CPU)(part) for part in parts)
    if CPU in found and set(found) != {CPU}:
        raise ValueError(f"{text!r} mixes the CPU, which is -1, with GPUs")
    if CPU not in found and len(set(found)) < len(found):
        raise ValueError(f"{text!r} names a GPU twice")
    return found


def require_count(listed: Sequence[int], count: int) -> None:
    if len(listed) != count:
        raise ValueError(f"it is {count}, and the device ids name {len(listed)}")
