"""The zoo's layers as torch's own modules and functions."""

from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pytest_dlbench import zoo
from pytest_dlbench.adapter import Array, Built
from pytest_dlbench.errors import CannotRun


def build(layer: zoo.Layer) -> Built:
    match layer:
        case zoo.Function():
            return layer.find(torch)
        case zoo.Conv(inputs, outputs, depthwise):
            groups = inputs if depthwise else 1
            conv = nn.Conv2d(inputs, outputs, layer.kernel, layer.stride, layer.pad, groups=groups)
            return _holding(conv, layer)
        case zoo.MaxPool():
            return Built(nn.MaxPool2d(layer.kernel, layer.stride, layer.pad))
        case zoo.MeanPool():
            return Built(nn.AvgPool2d(layer.kernel, layer.stride, layer.pad))
        case zoo.GlobalMeanPool():
            return Built(lambda x: x.mean((2, 3)))
        case zoo.BatchNorm(channels, epsilon):
            return _holding(nn.BatchNorm2d(channels, epsilon), layer)
        case zoo.Dense(inputs, outputs):
            return _holding(nn.Linear(inputs, outputs), layer)
        case zoo.Embedding(vocabulary, width):
            return _holding(nn.Embedding(vocabulary, width), layer)
        case zoo.LayerNorm(width, epsilon):
            return _holding(nn.LayerNorm(width, epsilon), layer)
        case zoo.RmsNorm(width, epsilon):
            return _holding(nn.RMSNorm(width, epsilon), layer)
        case zoo.Lstm():
            return _lstm(layer)
        case zoo.Attention():
            return Built(_attention)
        case zoo.Gemm(alpha, beta):
            return Built(lambda a, b, c: torch.addmm(c, a, b, alpha=alpha, beta=beta))
        case zoo.MatMul():
            return Built(torch.matmul)
        case zoo.Add():
            return Built(torch.add)
        case zoo.Relu():
            return Built(torch.relu)
        case zoo.Gelu():
            return Built(F.gelu)
        case zoo.Softmax():
            return Built(lambda x: torch.softmax(x, -1))
        case zoo.CrossEntropy():
            return Built(F.cross_entropy)
        case zoo.MeanSquaredError():
            return Built(F.mse_loss)
    raise CannotRun(f"the torch adapter cannot build {type(layer).__name__}")


def _load(module: nn.Module, weights: Mapping[str, Array]) -> None:
    given = {name: torch.from_numpy(array) for name, array in weights.items()}
    module.load_state_dict({**module.state_dict(), **given})


def _holding(module: nn.Module, layer: zoo.Layer) -> Built:
    _load(module, layer.weights())
    return Built(module)


def _lstm(layer: zoo.Lstm) -> Built:
    lstm, weights = nn.LSTM(layer.inputs, layer.hidden, batch_first=True), layer.weights()
    _load(
        lstm,
        {
            "weight_ih_l0": weights["input"],
            "weight_hh_l0": weights["recurrent"],
            "bias_ih_l0": weights["bias"],
            "bias_hh_l0": np.zeros_like(weights["bias"]),
        },
    )
    return Built(
        lambda x: lstm(x)[0],
        lambda held: {
            "input": held["lstm.weight_ih_l0"],
            "recurrent": held["lstm.weight_hh_l0"],
            "bias": held["lstm.bias_ih_l0"] + held["lstm.bias_hh_l0"],
        },
    )


def _attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    heads_first = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return F.scaled_dot_product_attention(*heads_first).transpose(1, 2)
