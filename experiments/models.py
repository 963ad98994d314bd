"""Whether the zoo's models are the usual ones, and whether their check finds a fault deep inside.

    python -m experiments.models torchvision keras decoders fault

`torchvision` and `keras` give the zoo's model another's weights, compare their outputs, and time
the two in alternation. Run nothing else on the machine meanwhile. `decoders` compares the logits of
`llama` and `moe` with those of transformers, and fetches one pretrained model.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from pytest_dlbench import CheckFailed, Input, check, frameworks, zoo
from pytest_dlbench.benchmark import models
from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.benchmark.run import run
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subjects.call import CallSubject
from pytest_dlbench.report import units
from pytest_dlbench.settings import Cell, TimingSettings

SHAPES = {"forward": (1, 3, 224, 224), "backward": (2, 3, 64, 64)}


def race(name: str, ours: Any, theirs: Any, cell: Cell, shape: tuple[int, ...]) -> None:
    adapter = frameworks.load(cell.framework)
    x = adapter.tensor(np.random.default_rng(0).standard_normal(shape), "fp32", "cpu")
    a, b = (adapter.to_numpy(adapter.in_mode(model, False)(x)) for model in (ours, theirs))
    timing = TimingSettings(max_time=4, target=0.002)
    settings = BenchmarkSettings(adapter, cell, [cell.phase], 0, timing)
    timing = run(
        CallSubject(Call(ours, [Input(*shape, grad=False)], check=False, rival=theirs)), settings
    ).timing
    print(
        f"{name} {cell.phase}: outputs differ by {np.abs(a - b).max() / np.abs(b).max():.1e}; "
        f"ours takes {units.seconds(timing.median.value)}, "
        f"and theirs {units.ratio(timing.rival.speedup)} of that"
    )


def torchvision() -> None:
    adapter = frameworks.load("torch")
    for name in ("resnet50", "vgg16", "densenet161"):
        theirs, _ = adapter.stock_model(name, quick=True)
        ours = adapter.build(zoo.MODELS[name].describe(), [SHAPES["forward"]]).fn
        ours.load_state_dict(
            dict(zip(ours.state_dict(), theirs.state_dict().values(), strict=True))
        )
        for phase, shape in SHAPES.items():
            race(name, ours.eval(), theirs.eval(), Cell("torch", "cpu", "fp32", phase), shape)


def resnet18_in_keras(shape: tuple[int, ...]) -> Any:
    from keras import Input, Model, layers

    def unit(x: Any, name: str, width: int, kernel: int, stride: int = 1) -> Any:
        if stride > 1 and kernel > 1:
            x = layers.ZeroPadding2D(kernel // 2)(x)
        padding = "valid" if stride > 1 else "same"
        x = layers.Conv2D(width, kernel, stride, padding, use_bias=False, name=name.format("conv"))(
            x
        )
        return layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=name.format("norm"))(x)

    image = Input(shape[1:])
    x = layers.ReLU()(unit(image, "{}", 64, 7, 2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for stage, width in enumerate((64, 128, 256, 512), 1):
        for block in range(2):
            name, stride = f"stage{stage}.{block}", 2 if stage > 1 and not block else 1
            y = layers.ReLU()(unit(x, name + ".body.{}1", width, 3, stride))
            y = unit(y, name + ".body.{}2", width, 3)
            x = unit(x, name + ".shortcut.{}", width, 1, 2) if stride > 1 else x
            x = layers.ReLU()(layers.Add()([y, x]))
    return Model(image, layers.Dense(1000, name="head")(layers.GlobalAveragePooling2D()(x)))


def keras() -> None:
    for phase, (batch, channels, *sides) in SHAPES.items():
        described = zoo.MODELS["resnet18"].describe()
        ours = frameworks.load("tensorflow").build(described, [(batch, channels, *sides)]).fn
        theirs = resnet18_in_keras(shape := (batch, *sides, channels))
        for layer in theirs.layers:
            if layer.weights:
                ours.get_layer(layer.name).set_weights(layer.get_weights())
        race("resnet18", ours, theirs, Cell("tensorflow", "cpu", "fp32", phase, "function"), shape)


def decoders() -> None:
    from experiments import zoo_decoders

    zoo_decoders.compare()


def fault() -> None:
    """The gradient that one convolution hands back is 5% too large: always, or in one dtype."""
    import torch

    for precision, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        for dtypes in ((dtype, torch.float64), (dtype,)):
            model, images = models.find("resnet50", Path(), None).build()
            model.get_submodule("stage3.3.body.conv2").register_forward_pre_hook(
                lambda _, args, dtypes=dtypes: _louder(args[0], dtypes)
            )
            try:
                print(f"MISSED: {check(model, images, precision=precision)}")
            except CheckFailed as failed:
                print(str(failed).splitlines()[0])


def _louder(x: Any, dtypes: tuple[Any, ...]) -> Any:
    x = x.clone()
    if x.requires_grad and x.dtype in dtypes:
        x.register_hook(lambda gradient: gradient * 1.05)
    return x


def main() -> None:
    parts = {part.__name__: part for part in (torchvision, keras, decoders, fault)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    for name in parser.parse_args().parts:
        parts[name]()


if __name__ == "__main__":
    main()
