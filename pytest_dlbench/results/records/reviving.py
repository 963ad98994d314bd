"""Records from the JSON that they were saved as."""

from typing import Any, TypeVar

T = TypeVar("T")


def from_json(kind: type[T], data: Any) -> T:
    """The inverse of `dataclasses.asdict`, for any record.

    Unknown fields are ignored. A wrong type raises a `ValueError` that says where it is.
    """
    import msgspec  # Here, since every pytest run imports the records.

    # A record that never left this process may still hold NumPy's scalars.
    plain = msgspec.to_builtins(data, enc_hook=lambda scalar: scalar.item())
    try:
        return msgspec.convert(plain, kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None
