"""The right answer for a file, worked out node by node with ONNX's reference evaluator."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from pytest_dlbench.adapter import Array, Following, GraphReference, GraphStep
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.frameworks.onnxruntime import classifiers, sessions
from pytest_dlbench.frameworks.onnxruntime import draws as random_operators
from pytest_dlbench.frameworks.onnxruntime.feeds import Feeds
from pytest_dlbench.frameworks.onnxruntime.nodes import (
    NodeEvaluator,
    describe,
    is_float,
    names_read,
    nested,
)

# The last bit of an input can change the result of these by any amount.
_DECIDING = {
    *("ArgMax", "ArgMin", "Hardmax", "TopK", "NonMaxSuppression", "NonZero", "Softmax"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "LogSoftmax"),
    *("Ceil", "Floor", "Round", "Sign", "DynamicQuantizeLinear"),
}
# These end by rounding to whole numbers. Their results are read and not their inputs, so that the
# runtime still fuses them with what comes before.
_QUANTISING = {"QuantizeLinear", "QLinearConv", "QLinearMatMul"}
_CLASSIFIERS = {"LinearClassifier", "TreeEnsembleClassifier"}
_UNCHECKED = "To time it unchecked, call dlbench(dl_model, check=False) in a test of your own."


def with_outputs(model: Any, names: Collection[str]) -> Any:
    """A copy that also returns these values, after its own outputs."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return copy


class FileReference(GraphReference):
    """`model` is the file's, with its functions inlined and with its external data in `folder`."""

    description = "ONNX's reference evaluator"

    def __init__(self, path: Path, folder: Path, model: Any, feeds: Feeds) -> None:
        self._path, self._folder, self._model, self._feeds = path, folder, model, feeds
        self._outputs = [value.name for value in model.graph.output]
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self._drawing = {
            node.output[0]: node for node in random_operators.drawing_nodes(model.graph)
        }
        self.extra_outputs = [name for name in self._drawing if name not in self._outputs]
        self.precision = "fp32"
        self.advice = feeds.advice
        self.notes = list(feeds.notes)
        if self._drawing:
            self.notes.append("its random draws are returned too, and given to the reference")

    def __call__(
        self,
        *inputs: Any,
        got: Mapping[str, Array] | None = None,
        following: Following = "nothing",
        compare: Callable[[GraphStep], None] = lambda step: None,
    ) -> Any:
        evaluators = self._evaluators
        values = self._feeds.by_name(inputs) | self._draws_in(got or {})
        followed = self._from_the_runtime(values, self._names_to_follow(following))
        last_reader = {name: one for one in evaluators for name in one.reads}
        kept = [*self._outputs, *self.extra_outputs]
        first_nan = None
        for evaluator in evaluators:
            feed = self._feed(evaluator.reads, values)
            results = self._run(evaluator, feed)
            if first_nan is None and any(map(_has_nan, results.values())):
                first_nan = evaluator.node
            for name in [name for name in results if name in followed]:
                theirs = followed.pop(name)
                if evaluator.node.op_type in _CLASSIFIERS and name == evaluator.node.output[0]:
                    results[name] = classifiers.right_labels(evaluator.node, results, theirs)
                compare(self._step(evaluator, feed, name, theirs, results[name]))
                results[name] = theirs
            values |= results
            for name in evaluator.reads:
                if last_reader[name] is evaluator and name not in kept:
                    values.pop(name, None)
        outputs = self._feed(kept, values)
        if _has_nan(list(outputs.values())) and _has_nan(list((got or {}).values())):
            start = describe(first_nan) if first_nan else "an input"
            raise self._refusal(f"on these inputs it returns NaN, which starts at {start}")
        return sessions.returned([outputs[name] for name in kept])

    def _refusal(self, why: str, advice: str = "") -> DlbenchError:
        return DlbenchError(f"{self._path.name} cannot be checked: {why}.\n{advice or self.advice}")

    @cached_property
    def _evaluators(self) -> list[NodeEvaluator]:
        opsets = {o.domain: o.version for o in self._model.opset_import}
        opsets.setdefault("", opsets.get("ai.onnx", onnx.defs.onnx_opset_version()))
        evaluators, lacking = [], set()
        for node in _in_order(self._model.graph.node):
            if kind := random_operators.hidden_draws(node):
                why = f"{describe(node)} is random, and what {kind} draws there cannot be read"
                raise self._refusal(why, f"Export it with the draws as an input. {_UNCHECKED}")
            try:
                if not self._drawing.keys() & set(node.output):
                    evaluators.append(NodeEvaluator(node, opsets))
            except (NotImplementedError, RuntimeError, ValueError):
                foreign = [inner for inner in nested(node) if inner.domain] or [node]
                lacking |= {f"{one.domain}.{one.op_type}".lstrip(".") for one in foreign}
        if lacking:
            advice = "Export it with other operators, or with a newer opset."
            if any(name.startswith("com.microsoft") for name in lacking):
                advice = "Give the file as it was before ONNX Runtime's tools rewrote it."
            why = f"ONNX's evaluator has no {', '.join(sorted(lacking))} to compare with"
            raise self._refusal(why, f"{advice} {_UNCHECKED}")
        return evaluators

    def _draws_in(self, got: Mapping[str, Array]) -> dict[str, Array]:
        names = [*self._outputs, *self.extra_outputs]
        draws = {}
        for name, node in self._drawing.items():
            draws[name] = got["output" if len(names) == 1 else f"output[{names.index(name)}]"]
            if not random_operators.fit_distribution(node, draws[name]):
                raise DlbenchError(
                    f"In ONNX Runtime, {describe(node)} of {self._path.name} does not draw from "
                    "its distribution. Try another release of onnxruntime."
                )
        return draws

    def _feed(self, names: Collection[str], values: Mapping[str, Any]) -> dict[str, Any]:
        """Weights are read when they are needed, so that no second copy of them all is held."""
        feed = {name: values[name] for name in names if name in values}
        for name in names:
            if name in self._constants and name not in feed:
                feed[name] = _values_of(self._constants[name], self._folder)
        return feed

    def _run(self, evaluator: NodeEvaluator, feed: Mapping[str, Any]) -> dict[str, Any]:
        node = evaluator.node
        if node.op_type == "Dropout" and any(feed.get(name) for name in node.input[2:]):
            why = f"{describe(node)} is in training mode, so it drops values at random"
            raise self._refusal(why, "Export the model in evaluation mode.")
        try:
            with np.errstate(all="ignore"):
                results = evaluator.run(feed)
        except MemoryError:
            raise
        except Exception as error:
            cause = sessions.quote(error.__cause__ or error)
            why = f"ONNX Runtime runs {describe(node)}, but ONNX's evaluator fails on it ({cause})"
            raise self._refusal(why, f"Try a newer release of onnx. {_UNCHECKED}") from None
        if (note := classifiers.note_on_surplus(node, feed)) and note not in self.notes:
            self.notes.append(note)
        computed = [y.dtype for y in results.values() if is_float(y) and node.op_type != "Constant"]
        if np.dtype(np.float16) in computed:
            self.precision = "fp16"
        return results

    def _names_to_follow(self, following: Following) -> list[str]:
        nodes = [evaluator.node for evaluator in self._evaluators]
        wanted: set[str] = set()
        if following == "operators":
            wanted = set(self._outputs).union(*(one.reads for one in self._evaluators))
        elif following == "decisions":
            wanted = {name for node in nodes if node.op_type in _DECIDING for name in node.input}
            wanted |= {node.output[0] for node in nodes if node.op_type in _QUANTISING}
        computed = (name for node in nodes if node.op_type != "Constant" for name in node.output)
        return [name for name in computed if name and name in wanted]

    def _from_the_runtime(self, feed: Mapping[str, Any], names: Sequence[str]) -> dict[str, Array]:
        """These values as a second session computes them. It takes the draws as inputs."""
        if not names:
            return {}
        model = with_outputs(self._model, [name for name in names if name not in self._outputs])
        for node in random_operators.drawing_nodes(model.graph):
            name = node.output[0]
            kind = onnx.helper.np_dtype_to_tensor_dtype(feed[name].dtype)
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, None))
            model.graph.node.remove(node)
        try:
            session = sessions.start(model.SerializeToString(), self._folder)
            found = session.run(list(names), feed)
        except Exception as error:
            why = (
                "its outputs alone do not show it to be right, and ONNX Runtime does not give "
                f"the values inside it ({sessions.quote(error)})"
            )
            raise self._refusal(why, _UNCHECKED) from None
        return {n: y for n, y in zip(names, found, strict=True) if isinstance(y, np.ndarray)}

    def _step(
        self, evaluator: NodeEvaluator, feed: Mapping[str, Any], name: str, got: Array, truth: Any
    ) -> GraphStep:
        node = evaluator.node
        is_quantised = node.op_type in (*_QUANTISING, "DynamicQuantizeLinear")
        perturbed = partial(self._perturbed, evaluator, feed, name)
        label = f"the result of {describe(node)}"
        return GraphStep(label, got, np.asarray(truth), is_quantised, perturbed)

    def _perturbed(self, evaluator: NodeEvaluator, feed: Mapping[str, Any], name: str) -> Array:
        rng = np.random.default_rng(0)

        def moved(x: Array) -> Array:
            ends = np.array([-np.inf, np.inf], x.dtype)
            towards = np.where(rng.random(x.shape) < 0.5, x, rng.choice(ends, x.shape))
            return np.asarray(np.nextafter(x, towards))

        feed = {key: moved(x) if is_float(x) else x for key, x in sorted(feed.items())}
        return np.asarray(self._run(evaluator, feed)[name])


def _values_of(constant: Any, folder: Path) -> Any:
    if not onnx.external_data_helper.uses_external_data(constant):
        return onnx.numpy_helper.to_array(constant)
    tensor = onnx.TensorProto()
    tensor.CopyFrom(constant)  # Reading external data changes it.
    return onnx.numpy_helper.to_array(tensor, str(folder))


def _has_nan(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_has_nan, value))
    return is_float(value) and bool(np.isnan(value).any())


def _in_order(nodes: Sequence[Any]) -> list[Any]:
    """Each after those that it reads from. The runtime does not ask that of a file."""
    makers = {name: index for index, node in enumerate(nodes) for name in node.output}
    before = {
        index: {makers[name] for name in names_read(node) if name in makers} - {index}
        for index, node in enumerate(nodes)
    }
    if all(max(earlier, default=-1) < index for index, earlier in before.items()):
        return list(nodes)
    return [nodes[index] for index in TopologicalSorter(before).static_order()]
