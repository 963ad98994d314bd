"""Runs a user's Keras layers and variables with the check's values, and puts them back.

Keras fixes a layer's dtype when it is made, and cloning through `get_config` fails for many
subclasses. So the variable inside each `keras.Variable` is swapped for one of the wanted dtype.
The adapter conformance test holds the private names that this needs.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import keras
import tensorflow as tf

from pytest_dlbench.adapter import Array, Part, PartHook, Variable
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.frameworks.tensorflow import tensors, training

# The variable that holds a Keras layer's random state.
SEED_STATE = "seed_generator_state"
# That state is a pair of 32-bit integers, which may be signed.
_SEED_LIMIT = 2**31


class PlainVariable:
    """A bare `tf.Variable`, whose dtype and device cannot be changed from outside."""

    def __init__(self, variable: Any) -> None:
        self.key = id(variable)
        self.trainable = bool(variable.trainable)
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
    """A `keras.Variable`, which gets another `tf.Variable` inside for each dtype and device."""

    def __init__(self, variable: Any) -> None:
        self._variable = variable
        self._own = variable._value
        self._original = self._own.numpy()
        self.key = id(self._own)
        # Freezing a layer leaves the tf.Variable inside as it was.
        self.trainable = bool(variable.trainable)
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

    @contextmanager
    def converted(self, dtype: str) -> Iterator[None]:
        """In here it has another dtype. Its gradient, or what is assigned to it, comes back."""
        wide = self.tensor
        cast = tf.cast(wide, tensors.native_dtype(dtype))
        narrow = cast if self.trainable else tf.Variable(cast, trainable=False)
        self._install(narrow)
        try:
            yield
        finally:
            self._install(wide)
            if not (self.trainable or tf.reduce_all(narrow == cast)):
                wide.assign(tf.cast(narrow, wide.dtype))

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


def _parts_of(layers: Sequence[Any]) -> list[tuple[Any, Part]]:
    """Each layer once, but for a recurrent layer's cells, which run in a loop that a GPU fuses."""
    cells = _ids_inside(layer for layer in layers if isinstance(layer, keras.layers.RNN))
    parts = {id(layer): (layer, _part(layer)) for layer in layers if id(layer) not in cells}
    return list(parts.values())


def _ids_inside(layers: Iterable[Any]) -> set[int]:
    return {id(inner) for layer in layers for inner in layer._flatten_layers(include_self=False)}


def _float_inputs(layers: Sequence[Any]) -> list[Any]:
    """What casts a model's arguments: its symbolic inputs, and a Sequential's input layer too."""
    input_layers = [layer for layer in layers if isinstance(layer, keras.layers.InputLayer)]
    symbols = [symbol for layer in layers for symbol in getattr(layer, "_inputs", None) or ()]
    symbols += [layer.output for layer in input_layers]
    inputs = input_layers + [symbol for symbol in symbols if isinstance(symbol, keras.KerasTensor)]
    return [one for one in inputs if keras.backend.is_float_dtype(one.dtype)]


class KerasModules:
    """The layers, modules and bare variables that a callable uses."""

    def __init__(self, found: Mapping[str, Any]) -> None:
        self._layers: list[Any] = []
        self._named: dict[int, tuple[str, Variable]] = {}
        self._random_states: list[KerasVariable] = []
        for prefix, root in found.items():
            self._add(prefix, root)
        roots = [root for root in found.values() if isinstance(root, keras.Layer)]
        inner = _ids_inside(roots)
        self._outermost = [root for root in roots if id(root) not in inner]
        self._parts = _parts_of(self._layers)
        self.variables = dict(self._named.values())
        self.has_modes = bool(self._layers)
        self.parts = [part for _, part in self._parts]
        # What `restore` puts back.
        self._policies = [(layer, layer.dtype_policy) for layer in self._layers]
        self._inputs = [(symbol, symbol.dtype) for symbol in _float_inputs(self._layers)]
        self._losses = [
            (layer, list(layer._losses), set(layer._loss_ids)) for layer in self._layers
        ]

    def _add(self, name: str, value: Any) -> None:
        if isinstance(value, keras.Layer):
            self._layers += value._flatten_layers()
        if isinstance(value, keras.Layer | tf.Module):
            for variable in value.variables:
                self._add(f"{name}.{variable.name}".lstrip(".").removesuffix(":0"), variable)
            return
        if value.name == SEED_STATE:
            self._random_states.append(KerasVariable(value))
            return
        kind = KerasVariable if isinstance(value, keras.Variable) else PlainVariable
        variable = kind(value)
        # Keras numbers its layers across the process, so their paths would make unstable names.
        namesakes = sum(taken.partition("#")[0] == name for taken, _ in self._named.values())
        if namesakes:
            name = f"{name}#{namesakes + 1}"
        self._named.setdefault(variable.key, (name, variable))

    def layers_of(self, part: Part) -> list[Any]:
        """The part's layer, and those inside it that are no parts of their own."""
        found = [layer for layer, known in self._parts if known is part]
        if found and isinstance(found[0], keras.layers.RNN):
            return list(found[0]._flatten_layers())
        return found

    def prepare(self, dtype: str, training: bool, seed: int) -> None:
        for index, state in enumerate(self._random_states):
            state.tensor.assign([(seed + index) % _SEED_LIMIT, 0])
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
            for layer, part in self._parts:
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
