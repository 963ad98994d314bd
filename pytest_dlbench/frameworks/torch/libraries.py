"""Finds an architecture in one of the libraries that are built on torch."""

from functools import partial
from pathlib import Path
from typing import Any

from pytest_dlbench.adapter import Architecture, Shape
from pytest_dlbench.errors import DlbenchError, suggestion
from pytest_dlbench.frameworks.torch import hugging_face, stock
from pytest_dlbench.zoo.models import IMAGENET


def architecture(library: str, name: str, folder: Path) -> Architecture:
    if library == "hf":
        return hugging_face.architecture(name, folder)
    return _from_timm(name)


def _from_timm(name: str) -> Architecture:
    """Only from timm's own registry, so nothing is fetched."""
    timm = stock.imported("timm")
    if ":" in name or not timm.is_model(name):
        raise DlbenchError(
            f"timm has no model {name!r}.{suggestion(name, timm.list_models())} "
            "`timm.list_models()` gives their names."
        )
    create = partial(timm.create_model, name, pretrained=False)
    return stock.architecture(f"timm:{name}", create, _timm_inputs)


def _timm_inputs(model: Any, quick: bool, sample: Shape | None) -> list[Any]:
    usual = model.pretrained_cfg.get("input_size", IMAGENET[1:])
    return [stock.images(model, tuple(usual), quick, sample)]
