"""Makes a checkout usable as if it were installed, with no network and no build."""

import os
import re
import zipfile
from collections.abc import Iterable
from importlib.metadata import distributions
from pathlib import Path

ROOT = Path(__file__).parents[2]


def environment(site: Path, wheels: Iterable[Path]) -> dict[str, str]:
    """For a process that is to import this checkout. What that takes is put into `site`."""
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    if not any(distributions(name="pytest-dlbench")):
        _write_entry_points(site)
    path = [str(ROOT), str(site), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(path), "PYTHONUNBUFFERED": "1"}


def missing_packages(site: Path) -> list[str]:
    """Those that dlbench needs, and that are neither installed nor in `site`."""
    always = [one for one in _project()["dependencies"] if ";" not in one]
    names = [re.split("[<>=]", one)[0] for one in always]
    return [
        name
        for name in names
        if not any(distributions(name=name)) and not any(distributions(name=name, path=[str(site)]))
    ]


def _project() -> dict:
    import tomllib

    return tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def _write_entry_points(site: Path) -> None:
    project = _project()
    folder = site / f"pytest_dlbench-{project['version']}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    lines = []
    for group, entries in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (folder / "entry_points.txt").write_text("\n".join(lines))
