"""Without scikit-learn, which is in the extra `digits`."""

import subprocess
import sys

import pytest

from pytest_dlbench import DlbenchError, datasets
from pytest_dlbench.cli.doctor import diagnoses
from pytest_dlbench.errors import NotInstalled
from pytest_dlbench.legacy import native
from pytest_dlbench.legacy.rows import CPU, SweepJob

ADVICE = 'pip install "pytest-dlbench[digits]"'


@pytest.fixture
def blocked(monkeypatch, tmp_path):
    """scikit-learn cannot be imported, here or in any process that a test starts."""
    monkeypatch.setitem(sys.modules, "sklearn", None)
    (tmp_path / "sklearn.py").write_text("raise ImportError('blocked')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")


def test_asking_for_the_digits_names_the_extra(blocked):
    with pytest.raises(DlbenchError) as raised:
        datasets.digits()
    assert ADVICE in str(raised.value)


@pytest.mark.parametrize(
    ("level", "words"), [("models", "time_to_accuracy"), ("distributed", "compressor and half")]
)
def test_shipped_benchmarks_are_skipped_with_that_reason(project, blocked, level, words):
    command = "-m", "pytest_dlbench", "run", level, "-k", words, "--dl-framework=torch"
    outcome = project.pytester.run(sys.executable, *command)
    assert outcome.ret == 0
    outcome.assert_outcomes(skipped=1)
    assert ADVICE in " ".join(outcome.stdout.str().split())


def test_a_sweep_needs_them_only_for_a_row_that_trains_on_them(blocked):
    def data_for(network, synthetic):
        job = SweepJob("cnn", network, (CPU,), 0, 8, 1, 64, 0.01)
        return native.data_for(job, synthetic, []).name

    assert data_for("lstm", synthetic=False) == "pydoc"
    assert data_for("fcn5", synthetic=True) == "synthetic"
    with pytest.raises(NotInstalled, match="digits"):
        data_for("fcn5", synthetic=False)


def test_the_doctor_says_so_and_calls_nothing_broken(blocked):
    [found] = (one for one in diagnoses.system() if one.subject == "digits")
    assert ADVICE in found.advice
    assert not found.is_problem


def test_scikit_learn_is_not_imported_until_the_digits_are_loaded():
    program = (
        "import sys; from pytest_dlbench import datasets; datasets.digits(); "
        "print('sklearn' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
