"""In a worker: makes imports come from this side's files.

An editable install, a `.pth` file or `PYTHONPATH` points at the user's checkout, or at another
clone of it. Left alone, both sides would import that, and every comparison would say "same".
"""

import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

_THIS_PACKAGE = Path(__file__).resolve().parents[2]
# Where a project usually keeps its packages.
PACKAGE_FOLDERS = ("", "src", "python", "lib")


class ImportRedirector:
    """An import finder that sends imports from the user's checkout to this side's copy of it.

    Attributes:
        files: Where the copy is.
        changed: If this side is one of two revisions, the files in which they differ.
        installed: The folders of installed packages.
    """

    def __init__(self, repository: Path, files: Path, changed: list[str] | None) -> None:
        self.repository = repository
        self.files = files
        self.changed = changed
        folders = [sysconfig.get_path(name) for name in ("purelib", "platlib")]
        folders += [*site.getsitepackages(), site.getusersitepackages()]
        folders += [entry for entry in sys.path if Path(entry).name.endswith("-packages")]
        self.installed = list(dict.fromkeys(Path(folder).resolve() for folder in folders))
        # An environment may live inside the checkout. Both sides are timed by one pytest-dlbench.
        prefixes = (Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix))
        inside = [prefix for prefix in prefixes if repository in prefix.parents]
        standard_library = Path(sysconfig.get_path("stdlib")).resolve()
        shared = (*self.installed, *inside, standard_library, _THIS_PACKAGE)
        self._shared = tuple(f"{folder}{os.sep}" for folder in shared)
        built = os.environ.get("DLBENCH_SITE")
        self._own = tuple(f"{folder}{os.sep}" for folder in (files, built) if folder)

    def is_shared(self, path: str | Path) -> bool:
        """Whether a path is in the environment, which both sides rightly use."""
        return f"{path}{os.sep}".startswith(self._shared)

    def is_own(self, path: str | Path) -> bool:
        """Whether a path is in this side's copy, or in what --dl-build has made of it."""
        return f"{path}{os.sep}".startswith(self._own)

    def changed_for_test(self, file: Path) -> frozenset[Path]:
        """Which of a test file and each conftest.py above it differ between the two revisions."""
        changed = frozenset(self.files / name for name in self.changed or ())
        return changed & {file, *(folder / "conftest.py" for folder in file.parents)}

    def install(self) -> None:
        """Redirect this process's imports, and those of any Python that it starts."""
        sys.path[:] = [str(self._moved(entry) or entry) for entry in sys.path]
        sys.meta_path.insert(0, self)
        if built := os.environ.get("DLBENCH_SITE"):
            sys.path.insert(0, built)
        inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        own = [entry for entry in sys.path if self.is_own(entry)] + self._changed_package_folders()
        entries = [*own, *(str(self._moved(entry) or entry) for entry in inherited if entry)]
        os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(entries))

    def _changed_package_folders(self) -> list[str]:
        """The folders that hold a changed package which is installed, by whatever means."""
        folders = []
        for path in sorted(self._changed_packages()):
            with suppress(ImportError):
                spec = self.find_spec(path.stem)
                if not (spec and spec.origin) or path.stem in sys.stdlib_module_names:
                    continue
                is_usual_place = path.parent in (self.files / name for name in PACKAGE_FOLDERS)
                if is_usual_place or Path(spec.origin).is_relative_to(path):
                    folders.append(str(path.parent))
        return folders

    def _changed_packages(self) -> set[Path]:
        """The top-level packages and modules in which something has changed."""
        packages = set()
        for name in self.changed or ():
            path = self.files / name
            while (path.parent / "__init__.py").exists() and path.parent != self.files:
                path = path.parent
            if path.stem.isidentifier() and (path.suffix == ".py" or path.is_dir()):
                packages.add(path)
        return packages

    def _moved(self, name: str) -> Path | None:
        """Where this side has a path of the user's checkout, or None for any other path."""
        path = Path(name).resolve()
        if not path.is_relative_to(self.repository) or self.is_shared(path) or self.is_own(path):
            return None
        return self.files / path.relative_to(self.repository)

    def _from_another_clone(self, name: str) -> Path | None:
        """Where this side has a file of another clone or worktree of the project."""
        if self.changed is None or self.is_shared(path := Path(name).resolve()):
            return None
        clone = clone_of(path)
        if clone is None or clone == self.repository or self.is_own(path):
            return None
        own = self.files / path.relative_to(clone)
        return own if own.is_file() else None

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Editable installs also use import hooks, which no change to `sys.path` reaches."""
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(
            filter(None, (finder.find_spec(name, path, target) for finder in finders)), None
        )
        if not (spec and spec.origin and spec.has_location):
            return spec
        # An installed package may be a link to the checkout. Its submodules follow it.
        if path is not None and self.is_shared(spec.origin):
            return spec
        moved = self._moved(spec.origin) or self._from_another_clone(spec.origin)
        if moved is None:
            return spec
        if not moved.exists():
            raise ModuleNotFoundError(
                f"No module named {name!r} in this revision. If it is built, pass --dl-build.",
                name=name,
            )
        return importlib.util.spec_from_file_location(name, moved)


def clone_of(path: Path) -> Path | None:
    """The root of the git clone that holds a path, if one does."""
    return next((folder for folder in path.parents if (folder / ".git").exists()), None)
