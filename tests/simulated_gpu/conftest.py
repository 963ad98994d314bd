from pathlib import Path

import pytest
import torch.utils.backend_registration

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _needs_a_backend_in_python():
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this release of torch cannot have a backend that is written in Python")


@pytest.fixture
def on_card(project, monkeypatch):
    """Runs a project's tests in a process that has the simulated card."""
    monkeypatch.setenv("PYTEST_PLUGINS", "tests.simulated_gpu.plugin")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    return lambda source, *options: project.run(source, *options, subprocess=True)
