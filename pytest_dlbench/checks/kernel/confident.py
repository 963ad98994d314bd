"""Logits that agree with their labels, as a trained model's do.

The gradient is then the small difference between a probability and 1. Code that rounds the
probability first loses all of it, and random logits never show that.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from pytest_dlbench.adapter import Array, Shape
from pytest_dlbench.checks import values
from pytest_dlbench.checks.arguments import Arguments, Sizes, Slot
from pytest_dlbench.checks.precision import FORMATS, rounded
from pytest_dlbench.dims import size_at

# The label's probability falls short of 1 by this many epsilons, a quarter of the gap below 1.
_SHORTFALL = 1 / 8
# In fp32 it is as in fp16, since there is no wider type that correct code would compute in.
_LEAST_EPSILON = FORMATS["fp16"].epsilon


@dataclass(frozen=True)
class LogitsAndLabels:
    """Logits and their labels. With no `axis` of classes, each logit has a label of 0 or 1."""

    logits: Slot
    labels: Slot
    axis: int | None


def pairs(arguments: Arguments, sizes: Sizes) -> list[LogitsAndLabels]:
    """The drawn tensors whose shapes and ranges fit logits and labels at these sizes."""
    drawn = [slot for slot in arguments.slots if slot.spec and not slot.has_structure]
    found: dict[str, LogitsAndLabels] = {}
    for logits in drawn:
        if logits.floating and logits.flagged and not _is_binary(logits, sizes):
            for labels in drawn:
                for axis in _axes(logits, labels, sizes):
                    found.setdefault(logits.name, LogitsAndLabels(logits, labels, axis))
    return list(found.values())


def _axes(logits: Slot, labels: Slot, sizes: Sizes) -> Iterator[int | None]:
    shape = logits.shape(sizes)
    if labels.shape(sizes) == shape and _is_binary(labels, sizes):
        yield None
    for axis in reversed(range(len(shape))):
        has_the_classes = shape[axis] == _classes(labels, sizes) > 1
        if has_the_classes and labels.shape(sizes) in _shapes_of_labels(shape, axis):
            yield axis


def _shapes_of_labels(shape: Shape, axis: int) -> list[Shape]:
    others = (*shape[:axis], *shape[axis + 1 :])
    with_a_one = (*shape[:axis], 1, *shape[axis + 1 :])
    return [others, with_a_one, (math.prod(others),)]


def _classes(slot: Slot, sizes: Sizes) -> int:
    count = slot.spec.integers if slot.spec else None
    return 0 if count is None else size_at(count, sizes)


def _is_binary(slot: Slot, sizes: Sizes) -> bool:
    spec = slot.spec
    assert spec is not None
    if spec.floating:
        return (spec.low, spec.high) == (0, 1)
    return spec.mask or _classes(slot, sizes) == 2


def agreeing(
    arguments: Arguments, sizes: Sizes, drawn: Mapping[str, Array], dtype: str
) -> dict[str, Array]:
    """The drawn values, with each label's logit far ahead of the others."""
    result = dict(drawn)
    lead = -math.log(_SHORTFALL * max(FORMATS[dtype].epsilon, _LEAST_EPSILON))
    for pair in pairs(arguments, sizes):
        logits = drawn[pair.logits.name]
        labels = drawn[pair.labels.name]
        if pair.axis is None:
            result[pair.labels.name] = (labels > 0.5).astype(labels.dtype)
            logits = logits + np.where(labels > 0.5, lead, -lead)
        else:
            logits = _with_a_lead(logits, labels, pair.axis, lead)
        own = pair.logits.dtype or dtype
        result[pair.logits.name] = values.clipped(rounded(logits, own), pair.logits.spec, own)
    return result


def _with_a_lead(logits: Array, labels: Array, axis: int, lead: float) -> Array:
    """An ignored label is outside the classes, and leaves its row alone."""
    total = np.logaddexp.reduce(logits, axis=axis, keepdims=True)
    classes: Array = np.indices(logits.shape, sparse=True)[axis]
    return np.where(classes == labels.reshape(total.shape), logits / 4 + total + lead, logits)
