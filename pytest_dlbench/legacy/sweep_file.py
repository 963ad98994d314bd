"""Reads a sweep file of either format, whole, before anything runs."""

import re
from pathlib import Path

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.legacy import config_file, csv_file
from pytest_dlbench.legacy.problems import Problems
from pytest_dlbench.legacy.rows import Sweep

LARGEST_FILE, MOST_ROWS = 1_000_000, 2_000
_ONLY_IN_A_CONFIG = re.compile(r"^\s*((tools|experiments)\s*:|\{)", re.MULTILINE | re.IGNORECASE)


def read(path: Path) -> Sweep:
    text = _text(path)
    lines = [f"{line}\n" for line in text.split("\n")]
    problems = Problems(path)
    if _ONLY_IN_A_CONFIG.search(text):
        sweep = config_file.read(lines, path.parent, problems)
    else:
        sweep = csv_file.read(lines, problems)
    problems.raise_any()
    if not sweep.rows:
        why = "every row has enabled 0" if sweep.disabled else "it has no rows"
        raise DlbenchError(f"{path} has nothing to run: {why}.")
    if len(sweep.rows) > MOST_ROWS:
        raise DlbenchError(f"{path} asks for over {MOST_ROWS:,} runs. Split it into several files.")
    return sweep


def _text(path: Path) -> str:
    try:
        if not path.is_file():
            raise DlbenchError(f"There is no file {path}. Give a .csv or a .config.")
        if path.stat().st_size > LARGEST_FILE:
            raise DlbenchError(f"{path} is over 1 MB, which is more than a sweep file can be.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DlbenchError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise DlbenchError(
            f'{path} is not UTF-8 text. Save it as UTF-8: in a spreadsheet, as "CSV UTF-8".'
        ) from None
