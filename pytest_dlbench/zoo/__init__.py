"""Layers described once. Each framework builds its own, with the same weights."""

from pytest_dlbench.zoo.images import BatchNorm, Conv, GlobalMeanPool, MaxPool, MeanPool
from pytest_dlbench.zoo.layer import Function, Layer
from pytest_dlbench.zoo.operators import (
    Add,
    CrossEntropy,
    Dense,
    Embedding,
    Gelu,
    Gemm,
    LayerNorm,
    MatMul,
    MeanSquaredError,
    Relu,
    RmsNorm,
    Softmax,
)
from pytest_dlbench.zoo.sequences import Attention, Lstm

__all__ = [
    "Add",
    "Attention",
    "BatchNorm",
    "Conv",
    "CrossEntropy",
    "Dense",
    "Embedding",
    "Function",
    "Gelu",
    "Gemm",
    "GlobalMeanPool",
    "Layer",
    "LayerNorm",
    "Lstm",
    "MatMul",
    "MaxPool",
    "MeanPool",
    "MeanSquaredError",
    "Relu",
    "RmsNorm",
    "Softmax",
]
