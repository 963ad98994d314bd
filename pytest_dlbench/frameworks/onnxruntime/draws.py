"""Random operators. The timed session returns their draws, and the reference is given those."""

from typing import Any

import onnx

from pytest_dlbench.adapter import Array
from pytest_dlbench.frameworks.onnxruntime.nodes import nested

_NORMAL = ("RandomNormal", "RandomNormalLike")
_UNIFORM = ("RandomUniform", "RandomUniformLike")
_RANDOM = (*_NORMAL, *_UNIFORM, "Bernoulli", "Multinomial")
# Right draws fail the Kolmogorov-Smirnov test this often.
_FALSE_ALARMS = 1e-9


def drawing_nodes(graph: Any) -> list[Any]:
    return [node for node in graph.node if node.op_type in (*_NORMAL, *_UNIFORM)]


def hidden_draws(node: Any) -> str | None:
    """The random operator in this node whose draws cannot be read, if it has one."""
    kinds = [inner.op_type for inner in nested(node)]
    if node.op_type not in (*_NORMAL, *_UNIFORM):
        kinds.append(node.op_type)
    return next((kind for kind in kinds if kind in _RANDOM), None)


def fit_distribution(node: Any, drawn: Array) -> bool:
    from scipy import stats  # It takes half a second, and few files need it.

    given = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    if node.op_type in _NORMAL:
        start, width, standard = given.get("mean", 0), given.get("scale", 1), stats.norm
    else:
        start = given.get("low", 0)
        width, standard = given.get("high", 1) - start, stats.uniform
    if not (width and drawn.size):
        return bool((drawn == start).all())
    test = stats.kstest((drawn.ravel() - start) / width, standard.cdf)
    return bool(test.pvalue > _FALSE_ALARMS)
