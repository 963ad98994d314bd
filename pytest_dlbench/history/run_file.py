"""One run as one pytest-benchmark file, whole on disk after every result."""

import json
import math
import os
import secrets
from collections.abc import Mapping
from dataclasses import asdict
from datetime import datetime, timezone
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pytest_dlbench.records import Source

FORMAT_VERSION = 1


def top_level(source: Source) -> dict[str, Any]:
    return {
        "format": FORMAT_VERSION,
        "version": version("pytest-dlbench"),
        "source": asdict(source),
    }


def finite(value: Any) -> Any:
    """`value` with null for every NaN and infinity, which JSON does not have."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _dumps(value: Any) -> str:
    # A test's parameters can be any object.
    return json.dumps(finite(value), default=repr, skipkeys=True)


class RunFile:
    def __init__(self, folder: Path, header: Mapping[str, Any], source: Source) -> None:
        # The random part keeps two runs that start in the same second apart.
        now = datetime.now(timezone.utc)
        self.path = folder / f"{now:%Y%m%dT%H%M%S.%fZ}-{secrets.token_hex(4)}.json"
        self._header = dict(header)
        self._top_level = top_level(source)
        self._entries: list[str] = []
        self._untimed: dict[str, list[Mapping[str, Any]]] = {"failures": [], "out_of_memory": []}

    def add(
        self,
        entry: Mapping[str, Any] | None = None,
        failure: Mapping[str, Any] | None = None,
        out_of_memory: Mapping[str, Any] | None = None,
    ) -> None:
        self._entries += [_dumps(entry)] if entry else []
        self._untimed["failures"] += [failure] if failure else []
        self._untimed["out_of_memory"] += [out_of_memory] if out_of_memory else []
        rest = _dumps({**self._header, "dlbench": {**self._top_level, **self._untimed}})
        # Entries are serialised once each, or a long run would spend its time doing that again.
        entries = ",\n".join(self._entries)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_suffix(".partial")
        partial.write_text(f'{{"benchmarks": [\n{entries}\n], {rest[1:]}\n', encoding="utf-8")
        os.replace(partial, self.path)

    def shown_from(self, folder: Path) -> Path:
        return self.path.relative_to(folder) if self.path.is_relative_to(folder) else self.path
