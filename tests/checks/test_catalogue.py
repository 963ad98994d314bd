"""The scorecard's catalogue on one seed. `python -m experiments.scorecard` runs twenty."""

from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

from experiments.catalogue import (
    torch_combinations,
    torch_correct,
    torch_declarations,
    torch_faults,
    torch_memory,
)
from experiments.catalogue.parts import custom
from pytest_dlbench.checks import search

FAULTS, CORRECT = list(torch_faults.fault), list(torch_correct.correct)
FAULTS += torch_memory.fault + torch_combinations.fault + torch_declarations.fault
CORRECT += torch_memory.correct + torch_combinations.correct + torch_declarations.correct
if find_spec("triton"):
    from experiments.catalogue import triton_ops

    FAULTS += triton_ops.fault
    CORRECT += triton_ops.correct
if find_spec("tensorflow"):
    from experiments.catalogue import tensorflow_ops

    FAULTS += tensorflow_ops.fault
    CORRECT += tensorflow_ops.correct

WITHOUT_REFERENCE = ("scale", "upstream", "strides", "shapes", "overwriting", "first call")
WITHOUT_REFERENCE += ("memory", "reused buffer", "autotuning", "registration")


def with_needs(entry):
    """The Triton of torch 2.6 cannot interpret an autotuner, and its opcheck ignores strides."""
    needs_newer = entry.kind == "autotuning" or "fake_kernel_with_other_strides" in entry.name
    too_old = pytest.mark.skipif(
        needs_newer and torch.__version__ < "2.7", reason="needs torch 2.7"
    )
    return pytest.param(entry, marks=too_old, id=entry.name)


def each(entries):
    return pytest.mark.parametrize("entry", list(map(with_needs, entries)))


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
    if "epsilon_that_depends" in entry.name and not with_reference and _has_a_bf16_epsilon():
        pytest.skip("this torch's RMSNorm is another function in bf16 than in float64")
    assert entry.failure(seed=0, with_reference=with_reference) is None


@each(torch_declarations.correct)
def test_every_kind_of_declaration_has_a_form_with_plain_ints(entry):
    plain = entry.with_plain_ints()
    assert "Dim(" not in repr(plain.make().args)
    assert plain.failure(seed=0) is None


def _has_a_bf16_epsilon():
    return torch.nn.functional.rms_norm(torch.full([1], 0.01, dtype=torch.bfloat16), [1]) < 0.5


@pytest.mark.parametrize("seed", [11, 14, 18, 19])
def test_the_rounding_of_cancelling_terms_is_allowed_and_no_more(seed):
    [entry] = [entry for entry in CORRECT if "batch_norm_of_two_samples" in entry.name]
    torch.manual_seed(seed)
    assert entry.failure(seed, with_reference=False) is None

    def faulty():
        made = entry.make()
        wrong = lambda upstream, x: upstream * (1.002 if x.dtype == torch.float32 else 1)  # noqa: E731
        made.fn[0].register_forward_hook(lambda _, x, y: custom(torch.clone, wrong)(y))
        return made

    torch.manual_seed(seed)
    assert "off by 0.2%" in replace(entry, make=faulty).failure(seed, with_reference=False)
