"""Each side runs its own code, wherever the repository and its installed copies are.

The benchmarks use pytest-benchmark's own fixture, so that a worker needs no framework.
"""

import errno
import shutil
import subprocess

import pytest

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.results import git
from tests.workers.test_gate import Repository

KERNEL = "import time\n\n\ndef work():\n    # Stands for a kernel.\n    time.sleep({})\n"
FAST, SLOW = KERNEL.format(0.001), KERNEL.format(0.01)
TEST = "{}\ndef test_work(benchmark):\n    benchmark(work)\n"


def gate(repository, *options):
    loose = "--dl-max-slowdown=100%", "--benchmark-max-time=0.05"
    return repository.project.run(None, "--dl-against=HEAD", *loose, *options, subprocess=True)


@pytest.fixture
def repository(project):
    made = Repository(project)
    made.write(".gitignore", "out.json\n.benchmarks\n__pycache__\nstd*\nrunpytest*\n")
    made.write("packages/fast/code/acme/__init__.py", FAST)
    made.write("test_it.py", TEST.format("from acme import work"))
    made.commit()
    return made


@pytest.mark.parametrize("kind", ["worktree", "clone"])
def test_an_install_of_another_checkout_is_redirected(repository, monkeypatch, tmp_path, kind):
    other = tmp_path / "other"
    repository.git(
        *(("worktree", "add", "-q") if kind == "worktree" else ("clone", "-q", ".")), other
    )
    monkeypatch.setenv("PYTHONPATH", str(other / "packages/fast/code"))
    repository.write("packages/fast/code/acme/__init__.py", SLOW)
    gate(repository)
    assert repository.outcomes == {"test_work": "slower"}


@pytest.mark.parametrize("folder", ["copy", "site-packages"])
def test_a_copy_that_belongs_to_neither_side_fails(repository, monkeypatch, tmp_path, folder):
    shutil.copytree(repository.path / "packages/fast/code", tmp_path / folder)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / folder))
    repository.write("packages/fast/code/acme/__init__.py", SLOW)
    result = gate(repository)
    assert repository.outcomes == {"test_work": "not compared"}
    result.stdout.fnmatch_lines(["*did not run its own code: it imported acme from *"])


def test_a_wheel_of_a_subfolder_fails_under_any_import_name(repository, monkeypatch, tmp_path):
    site = tmp_path / "site-packages"
    (site / "acme_kernels-1.dist-info").mkdir(parents=True)
    (site / "acme_kernels-1.dist-info/METADATA").write_text("Name: acme-kernels\nVersion: 1\n")
    (site / "acme_kernels-1.dist-info/RECORD").write_text("acme.py,,\n")
    (site / "acme.py").write_text(FAST)
    monkeypatch.setenv("PYTHONPATH", str(site))
    repository.write("packages/fast/setup.py", "setup(\n    name='acme_kernels',\n)\n")
    repository.commit()
    repository.write("packages/fast/kernel.cu", "// changed")
    gate(repository).stdout.fnmatch_lines(["*it imported the installed copy of acme*"])


def test_a_linked_install_is_redirected_and_so_is_a_python_that_the_test_starts(
    repository, monkeypatch, tmp_path
):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/acme").symlink_to(repository.path / "packages/fast/code/acme")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"))
    child = """
import acme, subprocess, sys
from acme import work
where = subprocess.check_output([sys.executable, "-c", "import acme; print(acme.__file__)"])
assert where.decode().strip() == acme.__file__
"""
    repository.write("test_it.py", TEST.format(child))
    repository.commit()
    repository.write("packages/fast/code/acme/__init__.py", SLOW)
    gate(repository)
    assert repository.outcomes == {"test_work": "slower"}


def test_a_file_that_is_only_named_like_a_library_is_no_copy(repository, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(repository.path / "packages/fast/code"))
    repository.write("examples/pluggy/__init__.py", "EXAMPLE = 1\n")
    gate(repository).assert_outcomes(passed=1)


def test_todays_side_is_the_tree_as_it_was_at_the_start(repository, monkeypatch):
    kernel = repository.path / "packages/fast/code/acme/__init__.py"
    monkeypatch.setenv("PYTHONPATH", str(kernel.parents[1]))
    kernel.write_text(SLOW)
    repository.write("test_saves.py", f"open({str(kernel)!r}, 'w').write({FAST!r})\n")
    gate(repository)
    assert kernel.read_text() == FAST
    assert repository.outcomes == {"test_work": "slower"}


def test_a_baseline_is_saved_from_the_tree_as_it_was_at_the_start(repository, monkeypatch):
    kernel = repository.path / "packages/fast/code/acme/__init__.py"
    monkeypatch.setenv("PYTHONPATH", str(kernel.parents[1]))
    repository.write("test_saves.py", f"open({str(kernel)!r}, 'w').write('work = None')\n")
    repository.commit()
    options = "--dl-save=main", "--dl-processes=1", "--benchmark-max-time=0.05"
    repository.project.run(None, *options, subprocess=True).assert_outcomes(passed=1)
    [run] = repository.project.history
    assert not run["dlbench"]["source"]["dirty"]


def test_the_baseline_gets_what_git_does_not_hold(repository, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(repository.path / "packages/fast/code"))
    beside = repository.path.with_name(f"{repository.path.name}-data")
    needs = f"""
import subprocess
from acme import work
from acme._version import VERSION
for name in ("weights/w.bin", "notes.csv", "../{beside.name}"):
    open(name).close()
assert subprocess.check_output(["git", "describe", "--tags"]).strip() == b"v1"
"""
    repository.write("test_it.py", TEST.format(needs))
    repository.commit()
    repository.git("tag", "v1")
    repository.write(".git/info/exclude", "weights/\n_version.py\n")
    repository.write("packages/fast/code/acme/_version.py", "VERSION = '1'\n")
    for name in ("weights/w.bin", "notes.csv", beside):
        repository.write(name, "1")
    repository.write("packages/fast/code/acme/__init__.py", SLOW)
    gate(repository)
    assert repository.outcomes == {"test_work": "slower"}
    assert (repository.path / "weights/w.bin").read_text() == "1"


def test_what_todays_tests_write_is_kept(repository):
    writes = "from time import time as work\nopen('side.txt', 'w').write({!r})"
    repository.write("test_it.py", TEST.format(writes.format("the baseline's")))
    repository.commit()
    body = "    open('table.csv', 'w').write('today')\n"
    repository.write("test_it.py", TEST.format("from time import time as work") + body)
    gate(repository)
    assert (repository.path / "table.csv").read_text() == "today"
    assert not (repository.path / "side.txt").exists()


def test_a_gate_may_be_started_in_an_ignored_folder(repository, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(repository.path / "packages/fast/code"))
    repository.write(".git/info/exclude", "build/\n")
    repository.write("build/log.txt", "")
    repository.write("pytest.ini", "")
    repository.write("packages/fast/code/acme/__init__.py", SLOW)
    monkeypatch.chdir("build")
    gate(repository, "../test_it.py").stdout.fnmatch_lines(["Slower than HEAD*"])


def test_a_project_that_the_repository_around_it_ignores_is_saved_in_place(repository, monkeypatch):
    repository.write(".git/info/exclude", "own/\n")
    repository.write("own/test_own.py", TEST.format("from time import time as work"))
    monkeypatch.chdir("own")
    options = "--dl-save=main", "--dl-processes=1", "--benchmark-max-time=0.05"
    repository.project.run(None, *options, subprocess=True).assert_outcomes(passed=1)


def test_generated_code_is_not_shared_with_the_baseline(repository):
    repository.write("test_it.py", TEST.format("from generated import work"))
    repository.commit()
    repository.write(".git/info/exclude", "generated.py\n")
    repository.write("generated.py", SLOW)
    repository.write("template.txt", SLOW)
    repository.git("add", "template.txt")
    gate(repository).stdout.fnmatch_lines(["The baseline did not run its own code*--dl-build."])


@pytest.fixture
def with_submodule(repository, tmp_path):
    subprocess.run(["git", "clone", "-q", repository.path, tmp_path / "library"], check=True)
    allowed = "-c", "protocol.file.allow=always"
    repository.git(*allowed, "submodule", "add", "-q", tmp_path / "library", "vendor")
    repository.commit()
    return repository


@pytest.mark.parametrize("how", [("mv", "vendor", "elsewhere"), ("rm", "-q", "vendor")])
def test_a_submodule_that_was_moved_or_removed_is_in_the_baseline(with_submodule, tmp_path, how):
    with_submodule.git(*how)
    assert git.export(with_submodule.path, "HEAD", tmp_path / "out") == []
    assert (tmp_path / "out/vendor/packages/fast/code/acme/__init__.py").read_text() == FAST


def test_a_submodule_that_is_not_initialised_is_named(with_submodule, tmp_path):
    clone = tmp_path / "clone"
    with_submodule.git("clone", "-q", ".", clone)
    assert git.export(clone, "HEAD", tmp_path / "out") == ["vendor"]
    with_submodule.git("-C", clone, "rm", "-q", "vendor")
    with pytest.raises(DlbenchError, match=r"submodule vendor at commit .* lacks"):
        git.export(clone, "HEAD", tmp_path / "again")


def test_a_full_temporary_folder_is_called_that(repository, monkeypatch):
    def full(*arguments, **keywords):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copy2", full)
    result = repository.run("--dl-against=HEAD")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*The disk that holds * is full*TMPDIR*"])
