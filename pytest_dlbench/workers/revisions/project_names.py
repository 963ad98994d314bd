"""Reads the name under which a folder's project is installed, without running any of its code."""

import ast
import configparser
import sys
from contextlib import suppress
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def project_names(folder: Path) -> set[str]:
    """The names that its project files declare. A file that cannot be parsed declares none."""
    readers = {
        "pyproject.toml": _in_pyproject,
        "setup.cfg": _in_setup_cfg,
        "setup.py": _in_setup_py,
    }
    names = set()
    for file, read in readers.items():
        with suppress(OSError, ValueError, SyntaxError, configparser.Error):
            name = read((folder / file).read_text(encoding="utf-8-sig", errors="replace"))
            if isinstance(name, str):
                names.add(name)
    return names


def _in_pyproject(text: str) -> object:
    document = tomllib.loads(text)
    match document:
        case {"project": {"name": name}} | {"tool": {"poetry": {"name": name}}}:
            return name
    return None


def _in_setup_cfg(text: str) -> object:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    parser.read_string(text)
    return parser.get("metadata", "name", fallback=None)


def _in_setup_py(text: str) -> object:
    """The literal in `setup(name=...)`."""
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.Call(func=ast.Name(id="setup") | ast.Attribute(attr="setup")):
                for keyword in node.keywords:
                    if keyword.arg == "name" and isinstance(keyword.value, ast.Constant):
                        return keyword.value.value
    return None
