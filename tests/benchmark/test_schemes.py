"""Training schemes and compressors on real ranks: right ones pass, and planted faults do not."""

import numpy as np
import pytest
import torch

from pytest_dlbench import compressors
from pytest_dlbench.checks.ranks.compressor_checker import tie_count
from pytest_dlbench.workers.ranks import network

TRAINING = """
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from pytest_dlbench import CheckFailed, Recipe, compressors, datasets, optimizers, schemes, zoo

pytestmark = pytest.mark.dlbench(ranks=3, phases="train")
DIGITS = datasets.digits()
NETWORK = zoo.Chain(zoo.FlatDense(64, 100, channels=1), zoo.Relu(), zoo.Dense(100, 10))
DATA = datasets.synthetic(shape=(1, 8, 8))

def model():
    layers = nn.Flatten(), nn.Linear(64, 100), nn.BatchNorm1d(100), nn.Dropout(0.1), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(100, 10))

def hook(scale=1 / 3, drop=None):
    def hook(state, bucket):
        x = bucket.buffer() * scale * (dist.get_rank() != drop)
        return dist.all_reduce(x, async_op=True).get_future().then(lambda f: f.value()[0])
    return hook

@pytest.fixture
def verdict(dlbench):
    \"""A failed check's message. It goes round the fixture, which would end the ranks.\"""
    from pytest_dlbench.benchmark.run import run
    from pytest_dlbench.benchmark.subjects.scheme import SchemeSubject
    from pytest_dlbench.benchmark.training.plan import TrainingPlan
    from pytest_dlbench.benchmark.training.setup import TrainingSetup

    def verdict(scheme, network=model):
        subject = SchemeSubject(scheme, TrainingSetup(network, TrainingPlan(DATA)), dlbench._ranks)
        try:
            run(subject, dlbench._runner.settings(lambda text: None))
        except CheckFailed as failed:
            return str(failed)
        return "passed"

    return verdict
"""


def test_every_scheme_follows_its_definition(project):
    without_fsdp = 0 if hasattr(torch.cpu.Stream, "record_event") else 2
    project.run(
        TRAINING
        + """
@pytest.mark.parametrize("clip", [None, 0.05])
@pytest.mark.parametrize(
    "scheme",
    [
        schemes.Ddp(), schemes.Ddp(hook()), schemes.Fsdp(), schemes.ParameterServer(),
        schemes.AsyncParameterServer(), schemes.LocalSteps(2), schemes.RingNeighbours(),
        schemes.Independent(),
    ],
    ids=str,
)
def test_it(dlbench, scheme, clip):
    check = dlbench.scheme(scheme, model, DATA, recipe=Recipe(clip=clip)).check
    assert "the ranks against" in check.against
""",
        "--dl-check-only",
    ).assert_outcomes(passed=16 - without_fsdp, skipped=without_fsdp)


def test_only_ties_excuse_a_compressor():
    reference = compressors.topk(0.5).reference
    assert tie_count(reference, np.array([3, 2, -2, 1], np.float32)) == 2
    assert tie_count(reference, np.array([3, 2.001, -2, 1], np.float32)) == 0


def test_planted_faults_are_caught(project):
    project.run(
        TRAINING
        + """
from pytest_dlbench.frameworks.torch.distributed import replicas

def mean(parameters):
    for parameter in parameters:
        dist.all_reduce(parameter.grad)
        parameter.grad /= 3

def test_exchanges(verdict):
    assert verdict(schemes.Own(mean)) == "passed"
    assert "by about 1, 1, 1, and a mean gives each 0.33" in verdict(schemes.Ddp(hook(1)))
    assert "by about 0.33, 0, 0.33" in verdict(schemes.Ddp(hook(drop=1)))
    assert "update of parameter 5.bias" in verdict(schemes.Own(lambda every: mean(every[:-1])))
    assert "is wrong" in verdict(schemes.Ddp(hook(0.34)))

def test_unequal_at_the_start(verdict, dl_ranks):
    def unequal():
        torch.manual_seed(dl_ranks.rank // 2)
        return model()

    assert "on rank 2 differs from rank 0's" in verdict(schemes.Own(mean), unequal)
    for shipped in schemes.Ddp(), schemes.LocalSteps(2), schemes.ParameterServer():
        assert verdict(shipped, unequal) == "passed"  # It copies rank 0's.

def test_one_scheme_is_not_another(verdict, monkeypatch):
    for scheme, other in [
        (schemes.RingNeighbours(), replicas.IndependentReplicas),
        (schemes.LocalSteps(3), replicas.IndependentReplicas),
        (schemes.Independent(), replicas.ParameterServerReplicas),
    ]:
        monkeypatch.setitem(replicas._KINDS, type(scheme), other)
        assert "is wrong" in verdict(scheme)

def test_compressors(verdict):
    topk = compressors.topk(0.05)

    def pair(compress, decompress, **more):
        return verdict(compressors.Pair(compress, decompress, **more))

    def above(g):  # Its payload has another size on each rank.
        return g[g.abs() > 1], g.flatten().abs() > 1, 2.0

    def scattered(payload, shape):
        return torch.zeros(shape).flatten().masked_scatter(payload[1], payload[0]) * payload[2] / 2

    assert pair(above, scattered, reference=lambda g: g * (abs(g) > 1)) == "passed"
    assert "is wrong" in pair(above, scattered, reference=lambda g: g * (g > 1))
    assert pair(lambda g: (g > 0, g.abs().mean()), lambda p, _: (p[0] * 2 - 1) * p[1]) == "passed"
    assert pair(topk.compress, topk.decompress, error_feedback=True) == "passed"
    misplaced = lambda payload, shape: topk.decompress(payload, shape).flip(-1)
    assert "unlike what went in" in pair(topk.compress, misplaced)
    assert "3 times the size of the mean" in verdict(compressors.Hook(hook(1)))
    assert "rank 1's gradient is dropped" in verdict(compressors.Hook(hook(drop=1)))
    assert "different gradients" in verdict(compressors.Hook(noop))
    assert verdict(compressors.Hook(hook(1), keeps_scale=False)) == "passed"
    assert verdict(compressors.Hook(default_hooks.bf16_compress_hook)) == "passed"

def noop(state, bucket):
    (done := torch.futures.Future()).set_result(bucket.buffer())
    return done
""",
        "--dl-check-only",
    ).assert_outcomes(passed=4)


def test_what_compressors_send_and_learn(project):
    outcome = project.run(
        TRAINING
        + """
pytestmark = pytest.mark.dlbench(ranks=2, phases="train")
WIDE = zoo.Chain(zoo.FlatDense(64, 2000, channels=1), zoo.Relu(), zoo.Dense(2000, 10))

@pytest.mark.parametrize("name", ["half", "topk", "powersgd", "late"])
def test_it(dlbench, name):
    late = compressors.Hook(powerSGD_hook.powerSGD_hook, powerSGD_hook.PowerSGDState(None))
    given = {"half": compressors.Fp16(), "topk": compressors.topk(0.1), "late": late}
    dlbench.scheme(given.get(name, compressors.PowerSgd()), WIDE, DIGITS, epoch_size=1280)

def test_ddp(dlbench):
    dlbench.scheme(schemes.Ddp(), NETWORK, DIGITS, batch=16, epoch_size=640)
"""
    )
    outcome.assert_outcomes(passed=5)
    half, topk, powersgd, late, ddp = project.results.values()
    weights = 4 * half["parameters"]
    for result, payload in (half, weights / 2), (topk, weights / 5), (late, weights):
        ranks = result["distributed"]
        assert ranks["compression"]["payload"] == pytest.approx(payload, rel=0.01)
        assert ranks["compression"]["counted"] == pytest.approx(ranks["bytes_sent"], rel=0.02)
        assert ranks["compression"]["twin_bytes_sent"] == pytest.approx(weights, rel=0.02)
    shares = [r["distributed"]["compression"]["compressed"] for r in (half, powersgd, late)]
    assert shares == [1, 0.8, 0]
    assert outcome.stdout.str().count("NEVER COMPRESSED") == 1
    twin = late["distributed"]["compression"]["twin"]
    assert twin["curves"][0]["first_losses"] == late["training"]["curves"][0]["first_losses"]
    assert topk["training"]["curves"][0]["first_losses"] != twin["curves"][0]["first_losses"]

    alone = "def test_it(dlbench):\n    dlbench.fit(NETWORK, DIGITS, batch=32, epoch_size=640)"
    project.run(TRAINING.replace("ranks=3, ", "") + alone).assert_outcomes(passed=1)
    [one] = project.results.values()
    curves = [result["training"]["curves"][0]["first_losses"] for result in (ddp, one)]
    assert curves[0] == pytest.approx(curves[1], abs=1e-4)


@pytest.mark.skipif(not network.is_available(), reason="needs a private network")
def test_tensorflow_strategies(project):
    pytest.importorskip("tensorflow")
    outcome = project.run(
        TRAINING
        + """
pytestmark = pytest.mark.dlbench(ranks=2, phases="train", frameworks="tensorflow")
NORMED = zoo.Chain(zoo.BatchNorm(1), NETWORK)

def test_workers(dlbench):
    result = dlbench.scheme(schemes.MultiWorkerMirrored(), NORMED, DIGITS, batch=8)
    assert result.training.accuracy > 0.7

@pytest.mark.dlbench(ranks=1)
def test_regularized(dlbench):
    import keras

    def model():
        dense = keras.layers.Dense(10, kernel_regularizer=keras.regularizers.L2(10.0))
        return keras.Sequential([keras.Input((8, 8, 1)), keras.layers.Flatten(), dense])

    assert dlbench.scheme(schemes.Mirrored(), model, DIGITS).training.accuracy < 0.7

def test_server(dlbench):
    dlbench.scheme(schemes.ParameterServerStrategy(), NETWORK, shape=(1, 8, 8))

@pytest.mark.dlbench(ranks=1)
def test_a_sum(dlbench, monkeypatch):
    import tensorflow as tf

    right = (context := tf.distribute.ReplicaContext).all_reduce
    monkeypatch.setattr(context, "all_reduce", lambda s, _, x: right(s, "SUM", x))
    dlbench.scheme(schemes.Mirrored(), NETWORK, DIGITS)
"""
    )
    outcome.assert_outcomes(passed=3, failed=1)
    outcome.stdout.fnmatch_lines(["*gradients by about 1, 1, and a mean gives each 0.5*"])
