"""Runs that were given a name."""

import os
import re
import secrets
import shutil
from pathlib import Path

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.results import reader
from pytest_dlbench.results.records import Run


def path(storage: Path, name: str) -> Path:
    if not re.fullmatch(r"\w[\w.+-]{0,99}", name):
        raise DlbenchError(f"{name!r} cannot name a baseline. Use only letters, digits and . _ + -")
    return storage / "baselines" / f"{name}.json"


def load(storage: Path, name: str) -> Run:
    """`name` is a baseline's, or the path of any run file."""
    if name.lower().endswith(".json") or Path(name).is_file():
        return reader.read(Path(name))
    file = path(storage, name)
    if not file.exists():
        others = ", ".join(sorted(other.stem for other in file.parent.glob("*.json"))) or "none"
        raise DlbenchError(
            f"There is no baseline {name!r} in {file.parent} (it has: {others}). "
            f"Save one with `pytest --dl-save {name}`."
        )
    return reader.read(file)


def save(run_file: Path, storage: Path, name: str) -> None:
    """Copies a run file. A baseline that it replaces is still in the history, as its own run."""
    file = path(storage, name)
    file.parent.mkdir(exist_ok=True)
    partial = file.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        shutil.copyfile(run_file, partial)
        os.replace(partial, file)
    finally:
        partial.unlink(missing_ok=True)
