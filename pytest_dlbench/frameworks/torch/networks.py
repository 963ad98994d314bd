"""The zoo's networks as plain modules, written as torchvision writes its own."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pytest_dlbench import zoo
from pytest_dlbench.frameworks.torch import layers
from pytest_dlbench.zoo.caching import CURRENT, cache_layout

# No backward pass needs what these return, so a ReLU may overwrite it.
_OVERWRITABLE = (zoo.Conv, zoo.BatchNorm, zoo.Dense)


def build(network: zoo.Network) -> nn.Module:
    model = _module(network, network.weights())
    vars(model)["cache_layout"] = cache_layout(network)
    return model


def _module(layer: zoo.Layer, weights: zoo.Weights) -> nn.Module:
    if not isinstance(layer, zoo.Network):
        return layers.module(layer, weights)
    parts = {name: _module(part, zoo.within(weights, name)) for name, part in layer.parts.items()}
    match layer:
        case zoo.Residual():
            return ResidualModule(
                parts["body"], parts.get("shortcut"), layer.relu, _ends_in_batch_norm(layer.body)
            )
        case zoo.Concat():
            return ConcatModule(parts["body"])
        case zoo.Mixture():
            return MixtureModule(parts["router"], parts["experts"])
        case zoo.Tied():
            return TiedModule(parts["embedding"], parts["body"])
    for before, module in zip(layer.parts.values(), list(parts.values())[1:], strict=False):
        if isinstance(module, nn.ReLU):
            module.inplace = isinstance(before, _OVERWRITABLE)
    return nn.Sequential(OrderedDict(parts))


def _ends_in_batch_norm(layer: zoo.Layer) -> bool:
    last = list(layer.parts.values())[-1] if isinstance(layer, zoo.Chain) else layer
    return isinstance(last, zoo.BatchNorm)


class ResidualModule(nn.Module):
    """Computes a `zoo.Residual`. With `inplace`, the sum overwrites the body's output."""

    zoo_kind = "Residual"

    def __init__(
        self, body: nn.Module, shortcut: nn.Module | None, relu: bool, inplace: bool
    ) -> None:
        super().__init__()
        self.body = body
        self.shortcut = shortcut
        self.inplace = inplace
        self.relu = nn.ReLU(inplace=True) if relu else None

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.body(x)
        skipped = x if self.shortcut is None else self.shortcut(x)
        y = y.add_(skipped) if self.inplace else y + skipped
        return y if self.relu is None else self.relu(y)


class ConcatModule(nn.Module):
    """Computes a `zoo.Concat`."""

    zoo_kind = "Concat"

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.body(x)], 1)


class MixtureModule(nn.Module):
    """Computes a `zoo.Mixture`."""

    zoo_kind = "Mixture"

    def __init__(self, router: nn.Module, experts: nn.Module) -> None:
        super().__init__()
        self.router = router
        self.experts = experts

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.experts(x, self.router(x))
        return y


class TiedModule(nn.Module):
    """Computes a `zoo.Tied`."""

    zoo_kind = "Tied"

    def __init__(self, embedding: nn.Module, body: nn.Module) -> None:
        super().__init__()
        self.embedding = embedding
        self.body = body

    def forward(self, tokens: Tensor) -> Tensor:
        y = self.body(self.embedding(tokens))
        if CURRENT.call is not None:
            y = y[:, -1:]  # Only the last token's logits are wanted.
        return F.linear(y, self.embedding.get_parameter("weight"))
