"""Runs a user's Flax NNX and Equinox modules with the check's values.

Their arrays are kept in boxes, as the zoo's are. For the length of each call, the user's module has
the attributes of a new one that is made from those boxes. That also reaches a closure that holds
the module, and nothing that the call changes is the user's.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp

from pytest_dlbench.adapter import Part, PartHook, Variable
from pytest_dlbench.frameworks.jax import compiling, libraries, tensors
from pytest_dlbench.frameworks.jax.equinox_calls import EquinoxCall, with_new_states
from pytest_dlbench.frameworks.jax.layer_hooks import LayerHooks
from pytest_dlbench.frameworks.jax.layer_names import Naming
from pytest_dlbench.frameworks.jax.libraries import ModuleLeaf, dotted
from pytest_dlbench.frameworks.jax.modules import RUN_MODE, JaxModules, JaxVariable, Module, assign
from pytest_dlbench.frameworks.jax.tensors import Parameter
from pytest_dlbench.frameworks.jax.training import to_bf16

# By a layer's id and the array's name in it. A layer that a reference shares has the same boxes.
_BOXES: WeakValueDictionary[tuple[int, str], Parameter] = WeakValueDictionary()
# It is part of the key of JAX's caches.
_TRACE = jax.make_user_context(0)
_TRACE_NUMBERS = count(1)
# A stream of keys starts below this, so that its 32-bit counter has room to advance.
_MOST_COUNTED = 2**31


class _RandomStream(JaxVariable):
    """A key or a counter, which each call's seed sets."""

    is_fixed = True


class BorrowedModule:
    """One module that the callable uses, with a box for each of its arrays."""

    def __init__(self, prefix: str, module: Any) -> None:
        self.module = module
        self.library = libraries.open_module(module)
        # They are held so that no other object can take the id of one.
        self._layers = self.library.submodules(module)
        self.boxes: dict[str, Parameter] = {}
        self.has_constants = False
        weights: dict[str, set[int]] = {name: set() for name in self._layers}
        for leaf in self.library.leaves:
            if isinstance(leaf.value, jax.Array) and not jnp.iscomplexobj(leaf.value):
                owner = self._owner(leaf.name)
                key = id(self._layers[owner]), leaf.name.removeprefix(owner).lstrip(".")
                box = self.boxes[leaf.name] = _BOXES.setdefault(key, _new_box(leaf))
                if jnp.issubdtype(box.value.dtype, jnp.floating):
                    weights[owner].add(id(box))
        self.parts = {
            name: Part(dotted(prefix, name), type(layer).__name__, frozenset(weights[name]))
            for name, layer in self._layers.items()
        }

    def _owner(self, name: str) -> str:
        while name not in self._layers:
            name = name.rpartition(".")[0]
        return name

    def variables(self) -> Iterator[tuple[str, Variable]]:
        for leaf in self.library.leaves:
            if box := self.boxes.get(leaf.name):
                is_stream = leaf.role == "counter" or tensors.is_key(leaf.value)
                yield leaf.name, _RandomStream(box) if is_stream else JaxVariable(box)

    def seed(self, seed: int) -> None:
        for leaf in self.library.leaves:
            if leaf.role == "counter" and (box := self.boxes.get(leaf.name)):
                info = tensors.describe(box)
                start = tensors.to_numpy(box) * 0 + seed % _MOST_COUNTED
                box.value = tensors.create(start, info.dtype, info.device)

    @contextmanager
    def lent(self, dtype: str) -> Iterator[None]:
        """What the call makes of its statistics and its streams of keys goes into their boxes."""
        leaves = self.library.leaves
        given = [self._value_of(leaf) for leaf in leaves]
        new, read = self.library.rebuilt(given, RUN_MODE.training, dtype)
        attributes = vars(self.module)
        own = dict(attributes)
        try:
            attributes.clear()
            attributes.update(vars(new))
            with self._noting_constants(given), warnings.catch_warnings():
                # Flax's batch norm writes fp32 into its statistics, which dlbench has cast.
                warnings.filterwarnings("ignore", "scatter inputs have incompatible", FutureWarning)
                yield
        finally:
            attributes.clear()
            attributes.update(own)
        for leaf, before, after in zip(leaves, given, read(), strict=True):
            box = self.boxes.get(leaf.name)
            if box and not box.trainable and after is not before:
                assign(box, _as_numbers(after).astype(box.value.dtype))

    def _noting_constants(self, leaves: Sequence[Any]) -> AbstractContextManager[None]:
        """Equinox has no buffers. Its users put an array through `stop_gradient` instead."""
        if not libraries.is_equinox(self.module):
            return nullcontext()
        usual = jax.lax.stop_gradient

        def noting(tree: Any) -> Any:
            self.has_constants |= not set(map(id, leaves)).isdisjoint(
                map(id, jax.tree.leaves(tree))
            )
            return usual(tree)

        return _replaced(jax.lax, "stop_gradient", noting)

    def _value_of(self, leaf: ModuleLeaf) -> Any:
        box = self.boxes.get(leaf.name)
        if box is None:
            return leaf.value
        if tensors.is_key(leaf.value):
            return jax.random.wrap_key_data(box.value, impl=jax.random.key_impl(leaf.value))
        return to_bf16(box.value) if RUN_MODE.mixed and box.trainable else box.value


def _as_numbers(array: Any) -> Any:
    return jax.random.key_data(array) if tensors.is_key(array) else jnp.asarray(array)


def _new_box(leaf: ModuleLeaf) -> Parameter:
    is_float = jnp.issubdtype(leaf.value.dtype, jnp.floating)
    return Parameter(_as_numbers(leaf.value), trainable=is_float and leaf.role == "weight")


class LibraryModules(JaxModules):
    """The modules of Flax NNX and Equinox that a callable uses, beside any of the zoo's."""

    def __init__(self, found: Mapping[str, Any]) -> None:
        super().__init__({name: one for name, one in found.items() if isinstance(one, Module)})
        self._borrowed = {
            name: BorrowedModule(name, one)
            for name, one in found.items()
            if not isinstance(one, Module)
        }
        named: dict[int, tuple[str, Variable]] = {}
        for prefix, borrowed in self._borrowed.items():
            for name, variable in borrowed.variables():
                named.setdefault(variable.key, (dotted(prefix, name), variable))
            self.parts += borrowed.parts.values()
        self.variables |= dict(named.values())
        self._direct = EquinoxCall(found[""]) if libraries.is_equinox(found.get("")) else None
        if self._direct and self._direct.key:
            self.variables["#key"] = _RandomStream(self._direct.key)
        self.has_modes = True
        self._dtype = "fp32"
        self._hooks: LayerHooks | None = None

    def prepare(self, dtype: str, training: bool, seed: int) -> None:
        super().prepare(dtype, training, seed)
        self._dtype = "bf16" if dtype == "autocast" else dtype
        for borrowed in self._borrowed.values():
            borrowed.seed(seed)
        if self._direct:
            self._direct.seed(seed)

    def lent_to(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        dtype = self._dtype
        direct = self._direct if self._direct and fn is self._borrowed[""].module else None

        def call(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = with_new_states((args, kwargs))
            with ExitStack() as stack:
                stack.enter_context(self._with_no_earlier_trace())
                if dtype == "fp64":
                    stack.enter_context(_same_dropout_as_in_fp32())
                for borrowed in self._borrowed.values():
                    stack.enter_context(borrowed.lent(dtype))
                if direct:
                    direct.settle(args, kwargs)
                if hooks := self._hooks or _hooks_that_name(stack):
                    for borrowed in self._borrowed.values():
                        hooks.follow(borrowed.module, borrowed.library, borrowed.parts)
                return (direct or fn)(*args, **kwargs)

        return call

    def running(self, part: Part) -> Any:
        """While the parts are watched, the layer that is being called as this one, or None."""
        return self._hooks.running(part) if self._hooks else None

    def _with_no_earlier_trace(self) -> Any:
        """A jitted function that closes over a module would keep the arrays that it first saw."""
        is_being_compiled = isinstance(jax.lax.iota(jnp.int32, 1), jax.core.Tracer)
        return _TRACE(next(_TRACE_NUMBERS)) if is_being_compiled else jax.disable_jit()

    @contextmanager
    def constants_held(self, run: Callable[[], object]) -> Iterator[None]:
        boxes = [
            box
            for borrowed in self._borrowed.values()
            if borrowed.has_constants
            for box in borrowed.boxes.values()
        ]
        usual = jax.lax.stop_gradient
        held: dict[Parameter, Any] = {}

        def holding(leaf: Any) -> Any:
            box = next((box for box in boxes if box.value is leaf), None)
            return usual(leaf) if box is None else held.setdefault(box, leaf)

        with ExitStack() as stack:
            if boxes:
                stack.enter_context(jax.disable_jit())  # Or a call would not come to `holding`.
                stop_gradient = partial(jax.tree.map, holding)
                stack.enter_context(_replaced(jax.lax, "stop_gradient", stop_gradient))
                run()
            yield

    @contextmanager
    def watched(self, watch: PartHook, dtype: str) -> Iterator[None]:
        before, self._hooks = self._hooks, LayerHooks(watch)
        # Each operator is compiled alone, which takes longer than the rest of the check.
        quickly = compiling.quickly() if dtype == "fp64" else nullcontext()
        try:
            with super().watched(watch, dtype), self._hooks, quickly:
                yield
        finally:
            self._hooks = before


def _hooks_that_name(stack: ExitStack) -> LayerHooks | None:
    """While the profiler is open, hooks that last as long as `stack`."""
    if not RUN_MODE.names_layers:
        return None
    return stack.enter_context(LayerHooks(stack.enter_context(Naming()).hook))


def _same_dropout_as_in_fp32() -> AbstractContextManager[None]:
    """A probability in float64 draws another mask from the same key."""
    usual = jax.random.bernoulli

    def in_fp32(key: Any, p: Any = 0.5, *args: Any, **kwargs: Any) -> Any:
        return usual(key, jnp.asarray(p, jnp.float32), *args, **kwargs)

    return _replaced(jax.random, "bernoulli", in_fp32)


@contextmanager
def _replaced(module: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    usual = getattr(module, name)
    setattr(module, name, function)
    try:
        yield
    finally:
        setattr(module, name, usual)
