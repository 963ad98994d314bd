"""Keeps names and reasons, which come from users' files, from being taken for anything but text."""

import re


def for_terminal(text: str) -> str:
    """Control characters are spelt out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def for_markdown(text: str) -> str:
    """Nothing is left that could make markup, a link or a mention.

    An underscore inside a word makes none, and stays.
    """
    special = r"[^\w ,.:;()%+=/×±†!'-]|(?<![^\W_])_|_(?![^\W_])|(?<=:)/|(?<=www)\."
    escaped = re.sub(special, lambda match: f"&#{ord(match[0])};", for_terminal(text))
    # GitHub finds a mention even in an escaped @, unless a zero-width space follows it.
    return escaped.replace("&#64;", "&#64;&#8203;")


def for_spreadsheet(value: object) -> object:
    """An apostrophe goes before what would be run as a formula. Numbers stay numbers.

    That holds after a semicolon too, since many spreadsheets split on that.
    """
    if not isinstance(value, str) or re.fullmatch(r"-?\d+(\.\d+)?", value):
        return value
    return re.sub(r"(^|;)(?=[ \"]*[-=+@])", r"\1'", " ".join(value.split()))
