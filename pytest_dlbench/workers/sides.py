"""The code that each side of a comparison runs."""

import os
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.history import git

_COMPILE_CACHES = ("TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


@dataclass(frozen=True)
class Side:
    """Attributes:
    scratch: A folder of its own, which goes when the run ends.
    repository: The user's checkout, if this side is one of two revisions of it.
    files: Where this side's copy of the repository is, which may be the checkout itself.
    """

    name: str
    scratch: Path
    python: str = sys.executable
    repository: Path | None = None
    files: Path | None = None
    environment: dict[str, str] = field(default_factory=dict)

    def moved(self, path: Path) -> Path:
        """This side's counterpart of a path in the user's checkout."""
        if self.repository and self.files and path.resolve().is_relative_to(self.repository):
            return self.files / path.resolve().relative_to(self.repository)
        return path

    def with_own_caches(self) -> "Side":
        """A cache that is keyed by an extension's name would hand one side the other's build."""
        caches = {name: str(self.scratch / name.lower()) for name in _COMPILE_CACHES}
        return replace(self, environment={**self.environment, **caches})


def environments(scratch: Path, python: str) -> tuple[Side, Side]:
    """Today's files in this environment, and in another."""
    ours = Side("this environment", scratch / "new")
    # Not resolved: a virtual environment's python is a link to one that knows nothing of it.
    theirs = Side(python, scratch / "old", os.path.abspath(python))
    return ours.with_own_caches(), theirs.with_own_caches()


def revisions(
    scratch: Path, repository: Path, sha: str, name: str, build: str | None, at: str | None = None
) -> tuple[Side, Side]:
    """The working tree, or the commit `at`, and a commit. A build gets a copy of the tree."""
    files = {side: scratch / side / repository.name for side in ("new", "old")}
    git.export(repository, sha, files["old"])
    if at:
        git.export(repository, at, files["new"])
    elif build:
        git.copy_working_tree(repository, files["new"])
    ours = Side(
        at[:10] if at else "the working tree",
        scratch / "new",
        repository=repository,
        files=files["new"] if build or at else repository,
    )
    theirs = Side(name, scratch / "old", repository=repository, files=files["old"])
    ours, theirs = ours.with_own_caches(), theirs.with_own_caches()
    return (_built(ours, build), _built(theirs, build)) if build else (ours, theirs)


def _built(side: Side, command: str) -> Side:
    environment = {**side.environment, "DLBENCH_SITE": str(side.scratch / "site")}
    (side.scratch / "site").mkdir()
    # With this environment's tools first, `python` and `pip` mean what the user expects.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    done = subprocess.run(
        command,
        shell=True,
        cwd=side.files,
        env={**os.environ, **environment, "PATH": path},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise DlbenchError(
            f"--dl-build failed for {side.name}, with exit status {done.returncode}:\n"
            f"{done.stdout[-3000:]}"
        )
    return replace(side, environment=environment)
