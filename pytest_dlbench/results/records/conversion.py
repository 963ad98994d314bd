"""Turns records into the dicts and lists of JSON, and back.

msgspec is imported inside the functions, since every pytest run imports the records.
"""

from typing import Any, TypeVar

T = TypeVar("T")


def to_json(record: object) -> Any:
    """A record, or a container of records, as plain dicts, lists, numbers and strings.

    NumPy's scalars become Python's. NaN and the infinities stay floats, so that they reach another
    process. Only a run file replaces them with null.
    """
    import msgspec

    return msgspec.to_builtins(record, enc_hook=_from_numpy)


def from_json(kind: type[T], data: object) -> T:
    """The inverse of `to_json`.

    Unknown fields are ignored. A wrong type raises a `ValueError` that says where it is.
    """
    import msgspec

    try:
        # Data that never left this process may still hold NumPy's scalars.
        return msgspec.convert(to_json(data), kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def _from_numpy(value: object) -> object:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a record cannot hold a {type(value).__name__}")
    return value.tolist()
