"""torchvision's classifiers, and what all stock models need to run with random weights."""

from collections.abc import Callable, Collection
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch
from torch import nn

from pytest_dlbench.adapter import Architecture, Shape
from pytest_dlbench.decoding import NotCausal
from pytest_dlbench.errors import DlbenchError, NotInstalled
from pytest_dlbench.frameworks.torch import causal_lm
from pytest_dlbench.inputs import Dim, Input
from pytest_dlbench.zoo.models import IMAGENET, QUICK_IMAGENET

# Left unsaid, these two warn and spend seconds in SciPy.
_OPTIONS = {"googlenet": {"init_weights": False}, "inception_v3": {"init_weights": False}}
# Enough images for a variance in the last stage, where each has only a few pixels.
_STATISTICS_BATCH = 8


def _models() -> Any:
    try:
        return import_module("torchvision.models")
    except (ImportError, RuntimeError) as error:
        raise NotInstalled(
            f"torchvision cannot be imported ({error}): install the release that matches torch"
        ) from error


def names() -> Collection[str]:
    found: list[str] = _models().list_models(_models())
    return found


def build(name: str, quick: bool) -> tuple[nn.Module, Shape]:
    torch.default_generator.manual_seed(0)
    model = _models().get_model(name, weights=None, **_OPTIONS.get(name, {}))
    recipe = _models().get_model_weights(name).DEFAULT.transforms
    side = getattr(model, "image_size", None) or recipe.keywords["crop_size"]
    return model, _prepare_for_images(model, (3, side, side), quick)


def imported(package: str) -> Any:
    try:
        return import_module(package)
    except (ImportError, RuntimeError) as error:
        raise NotInstalled(
            f"{package} cannot be imported ({brief(error)}): pip install {package}"
        ) from error


def brief(error: Exception) -> str:
    """Its first line, and the next too where a colon leads on to the reason."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    count = 1
    while count < len(lines) and lines[count - 1].endswith(":"):
        count += 1
    return f"{type(error).__name__}: {' '.join(lines[:count]).rstrip('.')}"


def architecture(
    name: str, create: Callable[[], Any], inputs: Callable[[Any, bool, Shape | None], list[Any]]
) -> Architecture:
    """`inputs` gets the model, whether the size is the quick one, and `--dl-input`."""

    def build(quick: bool, sample: Shape | None) -> tuple[Any, ...]:
        torch.default_generator.manual_seed(0)
        try:
            model = create()
        except Exception as error:
            raise DlbenchError(
                f"{name} cannot be built: {brief(error)}. Build it in a function of your own, "
                "and name that, as in nets:build."
            ) from error
        return model, *inputs(model, quick, sample)

    outline = _without_weights(create)
    if outline is None:
        return Architecture(build, parameters=None, may_decode=True)
    parameters = sum(weight.numel() for weight in outline.parameters())
    return Architecture(build, parameters, _may_decode(outline))


def _may_decode(model: nn.Module) -> bool:
    # An encoder such as BERT takes a cache too, and never uses it.
    can_generate = getattr(model, "can_generate", lambda: False)()
    try:
        return can_generate and causal_lm.decoder(model) is not None
    except NotCausal:
        return False


def _without_weights(create: Callable[[], nn.Module]) -> nn.Module | None:
    """The model, with no memory for its weights. A few cannot be made so."""
    try:
        with torch.device("meta"):
            return create()
    except Exception:
        return None


def images(model: nn.Module, usual: Shape, quick: bool, sample: Shape | None) -> Input:
    """The input of an image model, which is also made ready for it."""
    try:
        shape = _prepare_for_images(model, sample or usual, quick and not sample)
    except Exception as error:
        raise DlbenchError(
            f"The model does not take images of {'x'.join(map(str, sample or usual))}: "
            f"{brief(error)}. Give --dl-input a shape that it takes."
        ) from error
    return Input(Dim("batch", (QUICK_IMAGENET if quick else IMAGENET)[0]), *shape, grad=False)


def _prepare_for_images(model: nn.Module, shape: Shape, shrink: bool) -> Shape:
    """Returns the shape of a sample. Some models take their full size only."""
    if shrink:
        smaller = (shape[0], *map(min, shape[1:], QUICK_IMAGENET[2:]))
        with suppress(RuntimeError, AssertionError, ValueError):
            _give_real_statistics(model, smaller)
            return smaller
    _give_real_statistics(model, shape)
    return shape


def _give_real_statistics(model: nn.Module, shape: Shape) -> None:
    """Give the batch norms the statistics of one random batch.

    With those that they start with, deep networks overflow fp16, or fade to zero.
    """
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d)
    norms = {m: m.momentum for m in model.modules() if isinstance(m, kinds)}
    try:
        for norm in norms:
            norm.momentum = 1.0
        with torch.no_grad():
            model.train()(torch.randn(_STATISTICS_BATCH if norms else 1, *shape))
    finally:
        for norm, momentum in norms.items():
            norm.momentum = momentum
