"""Runs that were given a name."""

import os
import re
import secrets
import shutil
from pathlib import Path

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.results import reader


def path(storage: Path, name: str) -> Path:
    if not re.fullmatch(r"\w[\w.+-]{0,99}", name):
        raise DlbenchError(f"{name!r} cannot name a baseline. Use only letters, digits and . _ + -")
    return storage / "baselines" / f"{name}.json"


def load(storage: Path, name: str) -> reader.SavedRun:
    """By its name, or as the path of any run file."""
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
    """The baseline that this replaces is still in the history, as the run that it came from."""
    file = path(storage, name)
    file.parent.mkdir(exist_ok=True)
    partial = file.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        shutil.copyfile(run_file, partial)
        os.replace(partial, file)
    finally:
        partial.unlink(missing_ok=True)
