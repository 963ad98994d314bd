import pytest

from pytest_dlbench.workers.revisions.project_names import project_names


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("pyproject.toml", '[project]\nauthors = [\n{name = "me"}]\nname = "my-ops"'),
        ("pyproject.toml", "project.name = 'my-ops'"),
        ("pyproject.toml", '[project]\ndescription = """\nname = other\n"""\n"name" = "my-ops"'),
        ("pyproject.toml", '[tool.poetry]\nname = "my-ops"'),
        ("setup.cfg", "[metadata]\ndescription = 100% fast\nname: my-ops"),
        ("setup.py", "setup(ext_modules=[Extension(name='_C')], name='my-ops')"),
        ("setup.py", "import setuptools\nif True:\n    setuptools.setup(name='my-ops')"),
    ],
)
def test_a_name_is_read_however_its_file_is_laid_out(tmp_path, file, text):
    (tmp_path / file).write_text(text)
    assert project_names(tmp_path) == {"my-ops"}


@pytest.mark.parametrize("text", ["", "[[[", "project = 1", "[project]\nname = 1", "\0"])
def test_a_file_that_is_broken_or_has_no_name_declares_none(tmp_path, text):
    for file in ("pyproject.toml", "setup.cfg", "setup.py"):
        (tmp_path / file).write_text(text)
    assert project_names(tmp_path) == set()
