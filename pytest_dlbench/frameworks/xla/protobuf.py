"""Reads fields of a protocol buffer by their numbers, which a schema may never change.

JAX writes its traces in this format, and ships neither their schemas nor the protobuf package.
"""

from collections import defaultdict
from typing import Any

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class Message:
    """One level of a message. What is nested in it is decoded only when it is asked for."""

    def __init__(self, data: bytes) -> None:
        self._fields: dict[int, list[Any]] = defaultdict(list)
        at = 0
        while at < len(data):
            tag, at = _varint(data, at)
            wire_type = tag & 7
            value: int | bytes
            if wire_type == _VARINT:
                value, at = _varint(data, at)
            else:
                if wire_type == _LENGTH_DELIMITED:
                    size, at = _varint(data, at)
                else:
                    size = _FIXED_SIZES[wire_type]
                value = data[at : at + size]
                at += size
            self._fields[tag >> 3].append(value)

    def has(self, field: int) -> bool:
        return field in self._fields

    def number(self, field: int) -> int:
        """An integer that is not negative."""
        return int(self._fields.get(field, [0])[-1])

    def numbers(self, field: int) -> list[int]:
        """A repeated integer, which is packed."""
        packed = b"".join(self._fields.get(field, ()))
        found = []
        at = 0
        while at < len(packed):
            value, at = _varint(packed, at)
            found.append(value)
        return found

    def data(self, field: int) -> bytes:
        return bytes(self._fields.get(field, [b""])[-1])

    def text(self, field: int) -> str:
        return self.data(field).decode(errors="replace")

    def texts(self, field: int) -> list[str]:
        return [data.decode(errors="replace") for data in self._fields.get(field, ())]

    def message(self, field: int) -> "Message":
        return Message(self.data(field))

    def messages(self, field: int) -> list["Message"]:
        return [Message(data) for data in self._fields.get(field, ())]

    def map(self, field: int) -> dict[int, "Message"]:
        return {entry.number(1): entry.message(2) for entry in self.messages(field)}


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The integer that starts here, and where the next thing does."""
    value = shift = 0
    while (byte := data[at]) & 0x80:
        value |= (byte & 0x7F) << shift
        shift += 7
        at += 1
    return value | byte << shift, at + 1
