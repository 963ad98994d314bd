"""Recognises a framework's errors by their text, since all of these are plain RuntimeErrors."""

import re


def is_refused_write(error: Exception) -> bool:
    """Whether autograd refused a write to a tensor that it differentiates."""
    return "in-place" in str(error)


def is_about_overwriting(error: Exception) -> bool:
    """The same, or a backward pass found that a tensor which it had saved was overwritten."""
    return is_refused_write(error) or "inplace" in str(error)


def is_about_dtypes(error: Exception) -> bool:
    return re.search(r"dtype|scalar type", str(error)) is not None
