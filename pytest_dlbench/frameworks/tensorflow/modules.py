"""Borrows a user's Keras layers and variables.

Keras fixes a layer's dtype when it is made, and cloning through `get_config` fails for many
subclasses. So the variable inside each `keras.Variable` is swapped for one of the wanted dtype.
The adapter conformance test holds the private names that this needs.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import keras
import tensorflow as tf

from pytest_dlbench.adapter import Array, Part, PartHook, Variable
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.frameworks.tensorflow import tensors, training


class PlainVariable:
    """A bare `tf.Variable`, whose dtype and device cannot be changed from outside."""

    def __init__(self, variable: Any) -> None:
        self.key, self.trainable = id(variable), bool(variable.trainable)
        self.tensor = variable
        self._original = variable.numpy()

    def load(self, array: Array, dtype: str, device: str) -> None:
        info = tensors.describe(self.tensor)
        if info.dtype != dtype or (info.device != device and self.tensor.dtype.is_floating):
            raise DlbenchError(
                f"The tf.Variable {self.tensor.name!r} is {info.dtype} on {info.device} and cannot "
                f"be made {dtype} on {device}. Pass it as an argument, or hold it in a Keras layer."
            )
        self.tensor.assign(tensors.create(array, dtype, device))

    def restore(self) -> None:
        self.tensor.assign(self._original)


class KerasVariable:
    def __init__(self, variable: Any) -> None:
        self._variable = variable
        self._own = variable._value
        self._original = self._own.numpy()
        # Freezing a layer leaves the tf.Variable inside as it was.
        self.key, self.trainable = id(self._own), bool(variable.trainable)
        self.constraint = variable.constraint
        # A tf.function keeps the variables that it was traced with, so the stand-ins have to
        # live as long as the layer does.
        info = tensors.describe(self._own)
        self._stand_ins = vars(variable).setdefault("_dlbench_stand_ins", _StandIns()).by_place
        self._stand_ins[info.dtype, info.device] = self._own

    @property
    def tensor(self) -> Any:
        return self._variable._value

    def load(self, array: Array, dtype: str, device: str) -> None:
        value = tensors.create(array, dtype, device)
        if (dtype, device) in self._stand_ins:
            self._stand_ins[dtype, device].assign(value)
        else:
            self._stand_ins[dtype, device] = tf.Variable(value, trainable=self._own.trainable)
        self._install(self._stand_ins[dtype, device])

    def restore(self) -> None:
        self._own.assign(self._original)
        self._install(self._own)

    def _install(self, value: Any) -> None:
        self._variable._value = value
        self._variable._dtype = value.dtype.name


class _StandIns:
    """Keeps its variables out of sight of checkpoints, which track plain dicts."""

    def __init__(self) -> None:
        self.by_place: dict[tuple[str, str], Any] = {}


def _part(layer: Any) -> Part:
    whole = isinstance(layer, keras.layers.RNN)
    own = layer.weights if whole else (*layer._trainable_variables, *layer._non_trainable_variables)
    keys = frozenset(id(getattr(variable, "_value", variable)) for variable in own)
    return Part(layer.name, type(layer).__name__, keys)


class KerasModules:
    def __init__(self, found: Mapping[str, Any]) -> None:
        self._layers: list[Any] = []
        self._named: dict[int, tuple[str, Variable]] = {}
        self._random_states: list[KerasVariable] = []
        for prefix, root in found.items():
            self._add(prefix, root)
        self._policies = [(layer, layer.dtype_policy) for layer in self._layers]
        # A functional model casts its arguments to the dtypes of its symbolic inputs, and a
        # Sequential to that of its input layer too.
        entrances = [layer for layer in self._layers if isinstance(layer, keras.layers.InputLayer)]
        symbols = [s for layer in self._layers for s in getattr(layer, "_inputs", None) or ()]
        symbols += [layer.output for layer in entrances]
        self._inputs = [
            (entrance, entrance.dtype)
            for entrance in (*entrances, *(s for s in symbols if isinstance(s, keras.KerasTensor)))
            if keras.backend.is_float_dtype(entrance.dtype)
        ]
        self.variables = dict(self._named.values())
        self.has_modes = bool(self._layers)
        roots = [root for root in found.values() if isinstance(root, keras.Layer)]
        inner = {id(layer) for root in roots for layer in root._flatten_layers(include_self=False)}
        self._outermost = [root for root in roots if id(root) not in inner]
        self._losses = [
            (layer, list(layer._losses), set(layer._loss_ids)) for layer in self._layers
        ]
        # A recurrent layer's cell runs inside a loop, which a GPU fuses.
        cells = {
            id(c)
            for rnn in self._layers
            if isinstance(rnn, keras.layers.RNN)
            for c in rnn._flatten_layers(include_self=False)
        }
        self._parts = {
            id(layer): (layer, _part(layer)) for layer in self._layers if id(layer) not in cells
        }
        self.parts = [part for _, part in self._parts.values()]

    def _add(self, name: str, value: Any) -> None:
        if isinstance(value, keras.Layer):
            self._layers += value._flatten_layers()
        if isinstance(value, keras.Layer | tf.Module):
            for variable in value.variables:
                self._add(f"{name}.{variable.name}".lstrip(".").removesuffix(":0"), variable)
            return
        if value.name == "seed_generator_state":
            self._random_states.append(KerasVariable(value))
            return
        variable = (KerasVariable if isinstance(value, keras.Variable) else PlainVariable)(value)
        # Keras numbers its layers across the process, so their paths would make unstable names.
        twins = sum(taken.partition("#")[0] == name for taken, _ in self._named.values())
        self._named.setdefault(variable.key, (f"{name}#{twins + 1}" if twins else name, variable))

    def prepare(self, dtype: str, training: bool, seed: int) -> None:
        for index, state in enumerate(self._random_states):
            state.tensor.assign([(seed + index) % 2**31, 0])
        mixed = dtype == "autocast"
        native = "float32" if mixed else tensors.native_dtype(dtype).name
        policy = "mixed_bfloat16" if mixed else native
        for layer in self._layers:
            if layer.dtype_policy.name != policy:
                layer.dtype_policy = policy
        for symbol, _ in self._inputs:
            symbol._dtype = native

    def with_added_loss(self, loss: Any) -> Any:
        return training.with_added_loss(loss, self._outermost)

    def weight_penalty(self) -> Any:
        return training.weight_penalty(self._outermost)

    def stops_gradients(self, run: Callable[[], object]) -> bool:
        return training.stops_gradients(run)

    @contextmanager
    def watched(self, watch: PartHook, dtype: str) -> Iterator[None]:
        def around(call: Any, part: Part) -> Any:
            @wraps(call)
            def watching(*args: Any, **kwargs: Any) -> Any:
                if not tf.executing_eagerly():
                    return call(*args, **kwargs)
                args, kwargs = watch(part, True, (args, kwargs))
                return watch(part, False, call(*args, **kwargs))

            return watching

        with ExitStack() as stack:
            stack.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
            tf.config.run_functions_eagerly(True)
            for layer, part in self._parts.values():
                own = vars(layer)
                if "call" in own:
                    stack.callback(own.update, call=own["call"])
                else:
                    stack.callback(own.pop, "call")
                own["call"] = around(layer.call, part)
            yield

    def restore(self) -> None:
        for state in self._random_states:
            state.restore()
        for layer, losses, ids in self._losses:
            layer._losses[:] = losses
            layer._loss_ids.clear()
            layer._loss_ids.update(ids)
        for layer, policy in self._policies:
            layer.dtype_policy = policy
        for symbol, dtype in self._inputs:
            symbol._dtype = dtype
