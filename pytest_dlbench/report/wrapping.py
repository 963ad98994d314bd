"""Fits sentences to the terminal."""

import textwrap
from collections.abc import Iterable

from pytest_dlbench.report.escaping import for_terminal

WIDTH = 100
_REMARK_INDENT = " " * 6


def wrapped(paragraphs: Iterable[str], indent: str = "") -> list[str]:
    wrapper = textwrap.TextWrapper(WIDTH, initial_indent=indent, subsequent_indent=indent)
    return [line for text in paragraphs for line in wrapper.wrap(text)]


def remark_lines(
    text: str, indent: str = _REMARK_INDENT, later_indent: str = _REMARK_INDENT
) -> list[str]:
    """No word is broken, since a trace's path has to stay in one piece."""
    return textwrap.wrap(
        for_terminal(text),
        WIDTH,
        initial_indent=indent,
        subsequent_indent=later_indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
