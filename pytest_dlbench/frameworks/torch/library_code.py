"""Tells the code of an installed model library, which is not the user's to mend, from their own."""

import inspect
from pathlib import PurePath

import torch

# A user's own package may be installed too, so that alone says nothing.
_MODEL_LIBRARIES = frozenset({"diffusers", "peft", "timm", "torchvision", "transformers"})
_FOLDERS_OF_INSTALLED_CODE = frozenset({"site-packages", "dist-packages"})


def is_library_code(module_name: str, file: str) -> bool:
    is_installed = not _FOLDERS_OF_INSTALLED_CODE.isdisjoint(PurePath(file).parts)
    return is_installed and module_name.partition(".")[0] in _MODEL_LIBRARIES


def is_library_layer(layer: torch.nn.Module) -> bool:
    """Whether its forward pass is such code, and no hook can change what it gets or gives."""
    forward = inspect.getattr_static(layer, "forward", None)
    if not inspect.isfunction(forward) or layer._forward_hooks or layer._forward_pre_hooks:
        return False
    return is_library_code(forward.__module__ or "", forward.__code__.co_filename)
