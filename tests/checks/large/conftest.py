import pytest

from experiments.catalogue.as_large import as_large
from pytest_dlbench.checks import search


@pytest.fixture(autouse=True)
def small_tensors_count_as_large(monkeypatch):
    monkeypatch.setattr(search, "SHRINK_SECONDS", 0)
    with as_large():
        yield
