"""What the check must know of the classifiers that scikit-learn and the like are exported to."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from pytest_dlbench.adapter import Array

_LABELS = ("classlabels_ints", "classlabels_int64s", "classlabels_strings")
# Scores closer than this share of the largest are tied. It is one operator's tolerance in fp32.
_TIED = 2**-15


def _attributes(node: Any) -> dict[str, Any]:
    return {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}


def without_surplus(node: Any, features: int) -> Any:
    """A LinearClassifier with only the coefficients that an input so wide has a use for."""
    given = _attributes(node)
    if "intercepts" in given:
        given["coefficients"] = given["coefficients"][: len(given["intercepts"]) * features]
    return onnx.helper.make_node(node.op_type, node.input, node.output, domain=node.domain, **given)


def note_on_surplus(node: Any, feed: Mapping[str, Any]) -> str | None:
    """The runtime ignores surplus coefficients, which are a sign of a faulty export."""
    if node.op_type != "LinearClassifier":
        return None
    features = feed[node.input[0]].shape[-1]
    held, used = (
        len(_attributes(one)["coefficients"]) for one in (node, without_surplus(node, features))
    )
    if held == used:
        return None
    return f"LinearClassifier uses {used} of its {held} coefficients, so the export may be faulty"


def right_labels(node: Any, results: Mapping[str, Any], theirs: Array) -> Array:
    """The reference's labels, or the runtime's where their class ties for the best score."""
    ours, scores = np.array(results[node.output[0]], theirs.dtype), results.get(node.output[1])
    given = _attributes(node)
    classes: list[Any] = next((given[name] for name in _LABELS if name in given), [])
    labels = np.array([x.decode() if isinstance(x, bytes) else x for x in classes], theirs.dtype)
    if scores is None or theirs.shape != ours.shape or scores.shape != (ours.size, len(labels)):
        return ours
    margin = _TIED * np.abs(scores).max(axis=1, keepdims=True)
    is_best = scores >= scores.max(axis=1, keepdims=True) - margin
    is_tied = (is_best & (theirs.reshape(-1, 1) == labels)).any(axis=1)
    return np.where(is_tied.reshape(ours.shape), theirs, ours)
