"""The scorecard's catalogue on one seed. `python -m experiments.scorecard` runs twenty."""

from importlib.util import find_spec

import pytest

from experiments.catalogue import torch_correct, torch_faults
from pytest_dlbench.checks import search

FAULTS, CORRECT = list(torch_faults.fault), list(torch_correct.correct)
if find_spec("tensorflow"):
    from experiments.catalogue import tensorflow_ops

    FAULTS += tensorflow_ops.fault
    CORRECT += tensorflow_ops.correct

WITHOUT_REFERENCE = ("scale", "upstream", "strides", "shapes", "overwriting", "first call")


def each(entries):
    return pytest.mark.parametrize("entry", entries, ids=lambda entry: entry.name)


@pytest.fixture(autouse=True)
def no_shrinking(monkeypatch):
    monkeypatch.setattr(search, "SHRINK_SECONDS", 0)


@each(FAULTS)
def test_a_fault_is_caught(entry):
    message = entry.failure(seed=0)
    assert message
    assert "the call raised" not in message
    assert "cannot vouch" not in message


@each([entry for entry in FAULTS if entry.kind in WITHOUT_REFERENCE])
def test_a_fault_is_caught_without_a_reference(entry):
    assert entry.failure(seed=0, with_reference=False)


@each(CORRECT)
@pytest.mark.parametrize("with_reference", [True, False], ids=["reference", "alone"])
def test_correct_code_passes(entry, with_reference):
    assert entry.failure(seed=0, with_reference=with_reference) is None
