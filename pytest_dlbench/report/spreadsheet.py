"""Cells for a CSV that will be opened in a spreadsheet."""

import re


def as_text(value: object) -> object:
    """An apostrophe goes before what would be run as a formula. Numbers stay numbers.

    That holds after a semicolon too, since many spreadsheets split on that.
    """
    if not isinstance(value, str) or re.fullmatch(r"-?\d+(\.\d+)?", value):
        return value
    return re.sub(r"(^|;)(?=[ \"]*[-=+@])", r"\1'", " ".join(value.split()))
