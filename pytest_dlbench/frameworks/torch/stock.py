"""torchvision's classifiers, with random weights."""

from collections.abc import Collection
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch
from torch import nn

from pytest_dlbench.adapter import Shape
from pytest_dlbench.errors import NotInstalled
from pytest_dlbench.zoo.models import QUICK_IMAGENET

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
    if quick:
        # A few take their full size only.
        with suppress(RuntimeError, AssertionError, ValueError):
            return _with_real_statistics(model, QUICK_IMAGENET[1:])
    return _with_real_statistics(model, (3, side, side))


def _with_real_statistics(model: nn.Module, shape: Shape) -> tuple[nn.Module, Shape]:
    """Give the batch norms the statistics of one random batch.

    With those that they start with, deep networks overflow fp16, or fade to zero.
    """
    norms = {m: m.momentum for m in model.modules() if isinstance(m, nn.BatchNorm2d)}
    try:
        for norm in norms:
            norm.momentum = 1.0
        with torch.no_grad():
            model.train()(torch.randn(_STATISTICS_BATCH, *shape))
    finally:
        for norm, momentum in norms.items():
            norm.momentum = momentum
    return model, shape
