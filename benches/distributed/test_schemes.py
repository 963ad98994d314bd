"""Training schemes on the zoo's models, and gradient compressors on real digits."""

import pytest

from pytest_dlbench import Recipe, compressors, datasets, optimizers, schemes, zoo

pytestmark = pytest.mark.dlbench(ranks=2, phases="train")


def named(scheme, **marker):
    marks = pytest.mark.dlbench(frameworks=scheme.framework, **marker)
    return pytest.param(scheme, id=scheme.name, marks=marks)


@pytest.mark.dlbench(by_default=["alexnet_cifar-fp32"])
@pytest.mark.parametrize(
    "scheme",
    [
        named(schemes.Ddp(), ranks=[2, 3, 4]),
        named(schemes.Fsdp()),
        named(schemes.ParameterServer()),
        named(schemes.AsyncParameterServer(), ranks=3),
        named(schemes.LocalSteps(4)),
        named(schemes.RingNeighbours(), ranks=4),
        named(schemes.Independent()),
        named(schemes.Mirrored(2), ranks=1),
        named(schemes.MultiWorkerMirrored()),
        named(schemes.ParameterServerStrategy()),
    ],
)
def test_scheme(dlbench, scheme, dl_model):
    dlbench.scheme(scheme, dl_model)


COMPRESSORS = {
    "half": compressors.Fp16(),
    "topk": compressors.topk(0.01),
    "powersgd": compressors.PowerSgd(rank=2),
}
NETWORK = zoo.Chain(
    zoo.FlatDense(64, 512, 2.0, channels=1),
    zoo.Relu(),
    zoo.Dense(512, 512, 2.0),
    zoo.Relu(),
    zoo.Dense(512, 10),
)


@pytest.mark.parametrize("name", COMPRESSORS)
def test_compressor(dlbench, name):
    recipe = Recipe(optimizers.Sgd(0.02, momentum=0.9))
    options = {"recipe": recipe, "batch": 32, "epochs": 5, "seeds": 3}
    # By name, so that the test is skipped without the extra `digits`.
    dlbench.scheme(COMPRESSORS[name], NETWORK, datasets.named("digits"), **options)
