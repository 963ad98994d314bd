"""In a worker: makes imports come from this side's files, and verifies that they did.

An editable install, a `.pth` file or `PYTHONPATH` points at the user's checkout. Left alone, both
sides would import the working tree, and every comparison would say "same".
"""

import importlib.util
import json
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from functools import cached_property
from importlib.machinery import ModuleSpec
from importlib.metadata import distributions
from pathlib import Path
from types import ModuleType

_HARNESS = Path(__file__).resolve().parents[1]
_PACKAGE_FOLDERS = ("", "src", "python", "lib")


class Origin:
    def __init__(self, repository: Path, files: Path) -> None:
        self._repository, self._files = repository, files
        folders = [sysconfig.get_path(name) for name in ("purelib", "platlib")]
        folders += [*site.getsitepackages(), site.getusersitepackages()]
        self._installed = [Path(folder).resolve() for folder in folders]
        # An environment may live inside the checkout. Both sides are timed by one harness.
        prefixes = (Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix))
        inside = [prefix for prefix in prefixes if repository in prefix.parents]
        self._shared = [*self._installed, *inside, _HARNESS]
        self._seen: set[str] = set()
        self._problem: str | None = None

    def redirect(self) -> None:
        if self._files != self._repository:
            sys.path[:] = [str(self._moved(entry) or entry) for entry in sys.path]
            sys.meta_path.insert(0, self)
            # For any process that a test starts.
            inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
            os.environ["PYTHONPATH"] = os.pathsep.join(
                str(self._moved(e) or e) for e in inherited if e
            )
        if built := os.environ.get("DLBENCH_SITE"):
            sys.path.insert(0, built)

    def _moved(self, name: str) -> Path | None:
        path = Path(name).resolve()
        if not path.is_relative_to(self._repository) or any(map(path.is_relative_to, self._shared)):
            return None
        return self._files / path.relative_to(self._repository)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Editable installs also use import hooks, which no change to `sys.path` reaches."""
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(
            filter(None, (finder.find_spec(name, path, target) for finder in finders)), None
        )
        moved = self._moved(spec.origin) if spec and spec.origin and spec.has_location else None
        if moved is None:
            return spec
        if not moved.exists():
            raise ModuleNotFoundError(
                f"No module named {name!r} in this revision. If it is built, pass --dl-build.",
                name=name,
            )
        return importlib.util.spec_from_file_location(name, moved)

    def problem(self) -> str | None:
        """How code that is not this side's own came to be loaded, if any has been."""
        for name, file in self._loaded():
            if file not in self._seen:
                self._seen.add(file)
                self._problem = self._problem or self._judge(name, file)
        return self._problem

    def _loaded(self) -> Iterator[tuple[str, str]]:
        for name, module in list(sys.modules.items()):
            # Reading an attribute would make a lazy module load.
            names = (
                object.__getattribute__(module, "__dict__")
                if isinstance(module, ModuleType)
                else {}
            )
            if isinstance(file := names.get("__file__"), str) and os.path.isabs(file):
                yield name, file
        if sys.platform == "linux":
            with open("/proc/self/maps", errors="replace") as maps:
                yield from (("", line.split(None, 5)[5].strip()) for line in maps if ".so" in line)

    def _judge(self, name: str, file: str) -> str | None:
        if (
            self._files != self._repository
            and file.startswith(str(self._repository))
            and self._moved(file)
        ):
            return (
                f"it loaded {file} from the working tree. Find such files relative to __file__, "
                "and pass --dl-build for any that are built"
            )
        ours = name and "." not in name and name != "pytest_dlbench" and self._has_own(name)
        shared = ours and any(map(Path(file).resolve().is_relative_to, self._installed))
        if name and (shared or file in self._installed_copy):
            return (
                f"it imported the installed copy of {name}, which both sides share. Install it "
                "with `pip install -e .`, or pass --dl-build "
                """'pip install --no-deps --target "$DLBENCH_SITE" .'"""
            )
        return None

    @cached_property
    def _installed_copy(self) -> set[str]:
        """The files of any plain install of this project, whatever names they are imported by."""
        project = self._files / "pyproject.toml"
        text = project.read_text(errors="replace") if project.exists() else ""
        declared = re.search(r"^\[project\][^[]*?^name\s*=\s*.([\w.-]+)", text, re.M | re.S)
        files: set[str] = set()
        for found in distributions(path=[str(folder) for folder in set(self._installed)]):
            source = json.loads(found.read_text("direct_url.json") or "{}")
            from_here = (source.get("url", "") + "/").startswith(self._repository.as_uri() + "/")
            if not (from_here or declared) or source.get("dir_info", {}).get("editable"):
                continue
            name = _plain(found.name or "")
            if name != "pytestdlbench" and (
                from_here or (declared and name == _plain(declared[1]))
            ):
                files |= {str(file.locate()) for file in found.files or ()}
        return files

    def _has_own(self, name: str) -> bool:
        folders = (self._files / folder for folder in _PACKAGE_FOLDERS)
        return any(
            (f / name / "__init__.py").exists() or (f / f"{name}.py").exists() for f in folders
        )


def _plain(distribution: str) -> str:
    return re.sub(r"[-_.]", "", distribution).lower()
