"""In a worker: verifies that the code which has been loaded is this side's own revision."""

import json
import math
import os
import re
import sys
from collections.abc import Iterator
from functools import cached_property
from importlib.metadata import distributions
from pathlib import Path
from types import ModuleType

from pytest_dlbench.workers.revisions.imports import PACKAGE_FOLDERS, ImportRedirector, clone_of
from pytest_dlbench.workers.revisions.project_names import project_names

# A change to any other kind of file may have changed a compiled library.
_NO_BUILD_INPUT = re.compile(
    r"((?<!setup)(?<!build)\.py|\.(pyi|md|rst|ipynb|png|jpg|svg|csv|ini)|\.gitignore)$", re.I
)
_DEFINES_CODE = re.compile(rb"^\s*(def|class) |\blambda\b", re.M)
_BUILD_IT = """pass --dl-build 'pip install --no-deps --target "$DLBENCH_SITE" .'"""


class OwnCode:
    """Looks among the loaded modules and libraries for any that are not this side's revision.

    `is_working_tree` is true of the side that the checkout's ignored files were built from. The
    file `record` lists what this side's workers have found to be in order, to spare later ones.
    """

    def __init__(self, imports: ImportRedirector, is_working_tree: bool, record: Path) -> None:
        self._imports = imports
        self._is_working_tree = is_working_tree
        self._changed = imports.changed or []
        self._record = record
        record.touch()
        self._in_order = set(os.fsdecode(record.read_bytes()).split("\0"))
        self._seen_modules: dict[int, object] = {}
        self._problem: str | None = None

    def problem(self) -> str | None:
        """How code that is not this side's own came to be loaded, if any has been."""
        found = []
        for name, file in self._newly_loaded():
            if file not in self._in_order and self._problem is None:
                self._problem = self._problem_with(name, file)
                self._in_order.add(file)
                found.append(f"{file}\0")
        if found and self._problem is None:
            with self._record.open("ab") as record:
                record.write(os.fsencode("".join(found)))
        return self._problem

    def _newly_loaded(self) -> Iterator[tuple[str, str]]:
        """Each new module's name and file, and every shared library, which has no name."""
        for name, module in list(sys.modules.items()):
            if id(module) in self._seen_modules or not isinstance(module, ModuleType):
                continue
            self._seen_modules[id(module)] = module
            # Reading an attribute would make a lazy module load.
            file = object.__getattribute__(module, "__dict__").get("__file__")
            if isinstance(file, str) and os.path.isabs(file):
                yield name, file
        if sys.platform == "linux":
            with open("/proc/self/maps", errors="replace") as maps:
                yield from (("", line.split(None, 5)[5].strip()) for line in maps if ".so" in line)

    def _problem_with(self, name: str, file: str) -> str | None:
        imports = self._imports
        real = Path(os.path.realpath(file))
        if imports.is_own(real) or name.partition(".")[0] == "pytest_dlbench":
            return None
        if real.is_relative_to(imports.repository) and not imports.is_shared(real):
            return self._problem_with_checkout_file(real)
        if str(real) in self._installed_copy:
            return (
                f"it imported the installed copy of {name or real.name}, which both sides share. "
                f"Install it with `pip install -e .`, or {_BUILD_IT}"
            )
        if name and self._is_a_copy(name, real):
            return (
                f"it imported {name} from {real}, a copy which both sides share. Install this "
                f"checkout with `pip install -e .`, or {_BUILD_IT}"
            )
        return None

    def _problem_with_checkout_file(self, file: Path) -> str | None:
        """A side has links to the files that git ignores, which is fine unless they are built."""
        imports = self._imports
        name = str(file.relative_to(imports.repository))
        if (imports.files / name).resolve() != file:
            return f"it loaded {file} from the working tree. Find such files relative to __file__"
        if self._is_working_tree or clone_of(file) != imports.repository:
            return None
        if file.suffix == ".py":
            generated = bool(self._changed) and not self._is_data(file)
        else:
            generated = name in self._changed or self._builds_differ
        if not generated:
            return None
        return (
            f"it loaded {file}, which git ignores and which was built for the working tree. "
            "Pass the command that builds it as --dl-build"
        )

    def _is_data(self, file: Path) -> bool:
        """Whether it only has constants, and cannot have been generated from what has changed."""
        if _DEFINES_CODE.search(file.read_bytes()):
            return False
        changed = (self._imports.repository / name for name in self._changed)
        times = [path.stat().st_mtime for path in changed if path.exists()]
        return "version" in file.name or file.stat().st_mtime < min(times, default=math.inf)

    @cached_property
    def _builds_differ(self) -> bool:
        return not all(map(_NO_BUILD_INPUT.search, self._changed))

    def _is_a_copy(self, name: str, file: Path) -> bool:
        """Whether a module from elsewhere is one that the repository has too."""
        imports = self._imports
        top = name.partition(".")[0]
        if top in sys.stdlib_module_names:
            return False
        if name == top and any(
            (folder / name / "__init__.py").exists() or (folder / f"{name}.py").exists()
            for folder in (imports.files / folder for folder in PACKAGE_FOLDERS)
        ):
            return True
        return self._is_like_a_changed_file(name, file)

    def _is_like_a_changed_file(self, name: str, file: Path) -> bool:
        """In any layout, a copy shows by a changed file with the same path below its package."""
        imports = self._imports
        depth = name.count(".") + (2 if file.stem == "__init__" else 1)
        ending = "/" + "/".join(file.parts[-depth:])
        for changed in self._changed_by_name.get(file.name, ()):
            own = imports.files / changed
            if not f"/{changed}".endswith(ending):
                continue
            if (own.parents[depth - 1] / "__init__.py").exists():
                continue  # The repository's is a submodule of something else.
            if not imports.is_shared(file) or (own.is_file() and _are_alike(own, file)):
                return True
        return False

    @cached_property
    def _changed_by_name(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self._changed:
            found.setdefault(os.path.basename(name), []).append(name)
        return found

    @cached_property
    def _installed_copy(self) -> set[str]:
        """The installed files of the repository's projects, whatever names they are imported by."""
        imports = self._imports
        files = set()
        urls = {(imports.repository / folder).as_uri() for folder in self._folders}
        for found in distributions(path=list(map(str, imports.installed))):
            source = json.loads(found.read_text("direct_url.json") or "{}")
            name = _normalised(found.name or "")
            from_here = source.get("url", "").rstrip("/") in urls
            if name == "pytestdlbench" or not (from_here or name in self._projects):
                continue
            own = {os.path.realpath(str(file.locate())) for file in found.files or ()}
            if source.get("dir_info", {}).get("editable"):
                # Its Python is redirected, but some build tools install its compiled parts.
                own = {file for file in own if file.endswith(".so") and self._builds_differ}
            files |= own
        return files

    @cached_property
    def _folders(self) -> set[Path]:
        """The root, and every folder in which something changed."""
        return {Path(), *(folder for name in self._changed for folder in Path(name).parents)}

    @cached_property
    def _projects(self) -> set[str]:
        """The names of the projects that those folders declare."""
        folders = (self._imports.files / folder for folder in self._folders)
        return {_normalised(name) for folder in folders for name in project_names(folder)}


def _are_alike(one: Path, other: Path) -> bool:
    """Whether they share most of their lines, as unrelated files of one name do not."""
    ours, theirs = (set(path.read_bytes().splitlines()) - {b""} for path in (one, other))
    return 2 * len(ours & theirs) > max(len(ours), len(theirs))


def _normalised(distribution: str) -> str:
    return re.sub(r"[-_.]", "", distribution).lower()
