"""The models behind `dl_model`: the zoo's, a framework's own collection, and the user's."""

import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pytest_dlbench import frameworks, zoo
from pytest_dlbench.adapter import (
    Adapter,
    Architecture,
    Shape,
    SupportsModelFiles,
    SupportsModelLibraries,
    SupportsStockModels,
    is_any_module,
    require,
    supports,
)
from pytest_dlbench.benchmark import memory_limits
from pytest_dlbench.benchmark.calls import from_zoo, ownership
from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.checks import summary
from pytest_dlbench.decoding import Decoder, NotCausal, SupportsDecoding
from pytest_dlbench.errors import CannotRun, DlbenchError, NotInstalled, suggestion
from pytest_dlbench.inputs import Dim, Input
from pytest_dlbench.zoo.caching import CacheLayout, cache_layout
from pytest_dlbench.zoo.models import IMAGENET, QUICK_IMAGENET

_COLLECTIONS = {"torchvision": "torch", "keras": "tensorflow"}
_LIBRARIES = {"hf": "torch", "timm": "torch"}


@dataclass(frozen=True)
class Model:
    """What `dl_model` gives. Nothing is built before it is needed.

    `framework` is the one that it runs in. A model of the zoo has none until a test is given it.
    `may_decode` is False if it is known to be no causal language model.
    """

    name: str
    load: Callable[[Adapter, bool], Call]
    framework: str | None = None
    takes_dl_input: bool = False
    may_decode: bool = False
    quick: bool = True
    batch: int | None = None

    def __repr__(self) -> str:
        return self.name

    def with_batch(self, batch: int) -> "Model":
        """The same model, on batches of this size."""
        return replace(self, batch=batch)

    def with_prompt(self, length: int) -> "Model":
        """A causal language model on prompts of this many tokens, with room to decode one more."""
        if isinstance(length, bool) or not isinstance(length, int) or length < 1:
            raise DlbenchError(
                f"with_prompt takes a number of tokens, such as 128, not {length!r}."
            )

        def load(adapter: Adapter, quick: bool) -> Call:
            call = self.load(adapter, quick)
            decoder = _decoder_of(adapter, call.fn)
            tokens = next(iter(call.args), None)
            if decoder is None:
                raise CannotRun(f"{self.name} is not a causal language model")
            if not isinstance(tokens, Input) or tokens.floating or len(tokens.dims) != 2:
                raise CannotRun(f"{self.name} is not given Input(batch, length, integers=...)")
            if decoder.most_positions is not None and length >= decoder.most_positions:
                raise CannotRun(f"{self.name} has only {decoder.most_positions} positions")
            prompts = tokens.with_dims(tokens.dims[0], Dim("seq", length))
            return replace(call, args=[prompts, *call.args[1:]])

        return replace(self, load=load)

    def with_classes(self, classes: int) -> "Model":
        """A classifier of the zoo with this many outputs."""

        def load(adapter: Adapter, quick: bool) -> Call:
            call = self.load(adapter, quick)
            parts = dict(call.fn.parts) if isinstance(call.fn, zoo.Chain) else {}
            if not isinstance(head := parts.get("head"), zoo.Dense):
                raise DlbenchError(f"{self.name} has no last layer that dlbench can resize.")
            return replace(call, fn=zoo.Chain(**parts | {"head": replace(head, outputs=classes)}))

        return replace(self, load=load)

    def build(self) -> tuple[Any, ...]:
        """The framework's own model and then its inputs, as `dlbench` takes them."""
        adapter = frameworks.load(self.framework or "torch")
        call = self.call(adapter)
        call = from_zoo.native_call(adapter, call) if isinstance(call.fn, zoo.Layer) else call
        return call.fn, *call.args

    def call(self, adapter: Adapter) -> Call:
        call = self.load(adapter, self.quick)
        if self.batch is None:
            return call
        batch = Dim("batch", self.batch)
        resized = list(call.args)
        for index, arg in enumerate(call.args):
            if isinstance(arg, Input) and any(map(_is_batch, arg.dims)):
                resized[index] = arg.with_dims(*(batch if _is_batch(d) else d for d in arg.dims))
        if all(new is old for new, old in zip(resized, call.args, strict=True)):
            raise CannotRun(f"no input of {self.name} has a Dim called 'batch'")
        return replace(call, args=resized)


def _decoder_of(adapter: Adapter, model: Any) -> CacheLayout | Decoder | None:
    """For a network of the zoo, which is not built yet, the layout stands in."""
    if isinstance(model, zoo.Network):
        return cache_layout(model)
    try:
        return adapter.decoder(model) if supports(adapter, SupportsDecoding) else None
    except NotCausal:
        return None


def _is_batch(dim: object) -> bool:
    return isinstance(dim, Dim) and dim.name == "batch"


def find(name: str, folder: Path, sample: Shape | None) -> Model:
    """`folder` is where the user's own files are looked for, and `sample` overrides their input."""
    if name in zoo.MODELS:
        may_decode = cache_layout(zoo.MODELS[name].describe()) is not None
        return Model(name, partial(_from_zoo, name), may_decode=may_decode)
    library, colon, within = name.partition(":")
    if colon and library in _LIBRARIES:
        adapter = require(frameworks.load(_LIBRARIES[library]), SupportsModelLibraries)
        found = adapter.architecture(library, within, folder)
        load = partial(_from_library, found, sample)
        return Model(name, load, adapter.name, takes_dl_input=True, may_decode=found.may_decode)
    if name.lower().endswith(".onnx"):
        if not (path := folder / name).is_file():
            raise DlbenchError(f"There is no file {path}.")
        return Model(
            path.name, partial(_from_file, path, sample), "onnxruntime", takes_dl_input=True
        )
    prefix, colon, attribute = name.rpartition(":")
    if colon and prefix not in _COLLECTIONS:
        return _users_model(name, folder, sample)
    return _find_stock(name, prefix, attribute)


def _find_stock(name: str, only_collection: str, wanted: str) -> Model:
    known = [] if only_collection else list(zoo.MODELS)
    not_searched = ""
    for collection, framework in _COLLECTIONS.items():
        if only_collection not in ("", collection):
            continue
        try:
            names = require(frameworks.load(framework), SupportsStockModels).stock_models()
        except NotInstalled as error:
            not_searched += f" {collection}'s models were not looked at, because {error}."
            continue
        known += names
        for stock in names:
            if stock.lower() == wanted.lower():
                return Model(name, partial(_stock, stock), framework)
    raise DlbenchError(
        f"Unknown model {wanted!r}.{suggestion(wanted, known)}{not_searched} The zoo has "
        f"{', '.join(zoo.MODELS)}. Or give a name from torchvision or Keras Applications, "
        "hf:NAME, timm:NAME, an import path such as nets:build, or an .onnx file."
    )


def _samples(shape: Sequence[int], quick: bool) -> Input:
    return Input(Dim("batch", (QUICK_IMAGENET if quick else IMAGENET)[0]), *shape, grad=False)


def _from_zoo(name: str, adapter: Adapter, quick: bool) -> Call:
    entry = zoo.MODELS[name]
    batch, *rest = entry.quick if quick else entry.full
    network = entry.describe()
    data = Input(Dim("batch", batch), *rest, integers=network.vocabulary, grad=False)
    return Call(network, [data], recipe=entry.recipe)


def _stock(name: str, adapter: Adapter, quick: bool) -> Call:
    model, shape = require(adapter, SupportsStockModels).stock_model(name, quick)
    return Call(model, [_samples(shape, quick)], model=True)


def _from_library(
    architecture: Architecture, sample: Shape | None, adapter: Adapter, quick: bool
) -> Call:
    memory_limits.require_to_build(architecture.parameters or 0)
    model, *args = architecture.build(quick, sample)
    return Call(model, args, model=True)


def _from_file(path: Path, sample: Shape | None, adapter: Adapter, quick: bool) -> Call:
    batch = Dim("batch", (QUICK_IMAGENET if quick else IMAGENET)[0])
    file = require(adapter, SupportsModelFiles).open_model(path, batch, sample)
    return Call(
        file.fn,
        file.inputs,
        file.reference,
        output_dtype=file.output_dtype,
        model=True,
        parameters=file.parameters,
    )


def _users_model(name: str, folder: Path, sample: Shape | None) -> Model:
    module, _, attribute = name.rpartition(":")
    if module.endswith(".py"):
        folder, module = (folder / module).parent, Path(module).stem
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        factory = pkgutil.resolve_name(f"{module}:{attribute}")
        made = _call_of(factory)
        owner = ownership.adapter_for(made)
    except Exception as error:
        raise DlbenchError(
            f"The model {name} cannot be made: {summary(error)}. Name a model, or a class or "
            "function that takes no arguments and returns one, as in nets:build."
        ) from error

    def load(adapter: Adapter, quick: bool) -> Call:
        adapter.seed(0)
        call = _call_of(factory)
        if sample or not call.args:
            image = (QUICK_IMAGENET if quick else IMAGENET)[1:]
            shape = sample or adapter.sample_shape(call.fn) or image
            call = replace(call, args=[_samples(shape, quick)])
        return call

    may_decode = _decoder_of(owner, made.fn) is not None
    return Model(
        f"{module}:{attribute}", load, owner.name, takes_dl_input=True, may_decode=may_decode
    )


def _call_of(factory: Any) -> Call:
    """Of a model, or of what makes a model and perhaps its inputs."""
    is_module = any(is_any_module(adapter, factory) for adapter in ownership.imported_adapters())
    made = factory if is_module else factory()
    fn, *args = made if isinstance(made, tuple) else (made,)
    if not callable(fn):
        raise TypeError(f"it gave a {type(fn).__name__}, which cannot be called")
    return Call(fn, args)
