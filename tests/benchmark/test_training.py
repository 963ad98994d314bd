"""Training runs: their clock, their curves, and what fails them."""

import numpy as np
import pytest

from pytest_dlbench import DlbenchError, datasets, samplers
from pytest_dlbench.benchmark.training import feed
from pytest_dlbench.benchmark.training.loop import TrainingLoop
from pytest_dlbench.benchmark.training.plan import TrainingPlan
from pytest_dlbench.datasets import Split

SORTED = np.repeat([0, 1], 50)
IMPORTS = """
from pytest_dlbench import Recipe, datasets, optimizers, samplers, zoo

pytestmark = pytest.mark.dlbench(phases="train")
DIGITS = datasets.digits()

def mlp(*more):
    return torch.nn.Sequential(torch.nn.Flatten(), *more, torch.nn.Linear(64, 10))
"""


class Fake:
    """Reading a batch takes 1 s, a step 10 s and a test 1000 s. Seed n learns in n + 1 epochs."""

    def __init__(self):
        self.now = self.left = 0

    def read(self, indices):
        self.now += 1
        return SORTED[indices], SORTED[indices]

    def restart(self, seed):
        self.now, self.left = self.now + 500, seed + 1

    def begin_epoch(self):
        self.left -= 1

    def stage(self, x, y):
        return x

    def step(self, staged):
        self.now += 10
        return 0.5

    def combined(self, *found):
        return found

    def tester(self):
        self.now += 1000
        return lambda x: np.eye(2)[x if self.left <= 0 else 0 * x]

    def train(self, **plan):
        split = Split(100, self.read, SORTED)
        plan = TrainingPlan(datasets.digits(), **plan)
        return TrainingLoop(self, plan, split, split, 30, clock=lambda: self.now).run()


def test_the_clock_counts_waiting_and_steps_and_nothing_else():
    found = Fake().train(epochs=9, target=0.9)
    assert [curve.seconds for curve in found.curves] == [44, 88, 132, 176, 220]
    assert (found.seconds, found.seconds_to_target) == (660, 132)
    assert (found.batches_per_epoch, found.seconds_per_batch, found.waiting_per_batch) == (4, 11, 1)
    # The padding of the last test batch is not counted.
    assert [epoch.accuracy for epoch in found.curves[1].epochs] == [0.5, 1.0]
    assert (found.perplexity, set(found.missing)) == (None, {"perplexity"})


def test_one_seed_that_misses_the_target_fails():
    with pytest.raises(DlbenchError, match=r"Seed 4 missed the target of 90% .* 50.0%"):
        Fake().train(epochs=4, target=0.9)


def test_label_bias_tells_samplers_apart():
    def bias(sampler):
        return feed.label_bias(SORTED, feed.SampleOrder(sampler, 100, 0).take(10, 10))

    in_order, shuffled = bias(samplers.in_order), bias(samplers.shuffled)
    assert (in_order.epoch, in_order.batch, shuffled.epoch) == (0, 0.5, 0)
    assert shuffled.batch == pytest.approx(shuffled.shuffled_batch, abs=0.06)
    assert bias(lambda count, rng: rng.integers(60, size=count)).epoch == pytest.approx(
        1 / 3, abs=0.08
    )


def test_short_epochs_go_on_through_the_data():
    order = feed.SampleOrder(samplers.shuffled, 100, 0)
    assert len(set(np.concatenate([order.take(2, 10) for _ in range(5)]).flat)) == 100
    with pytest.raises(DlbenchError, match="indices from 0 to 99"):
        feed.SampleOrder(lambda count, rng: range(1, 101), 100, 0).take(1, 10)


def test_batches_that_are_read_ahead_keep_their_order():
    rows = np.arange(40).reshape(20, 2)
    got = feed.batches(Split(40, lambda at: (at, at), slow=True), rows)
    assert [x.tolist() for x, _ in got] == rows.tolist()


def test_torch_tensorflow_and_jax_agree_on_their_first_losses(project):
    outcome = project.run(
        IMPORTS
        + """
@pytest.mark.dlbench(frameworks=["torch", "tensorflow", "jax"])
def test_same(dlbench):
    convolution = zoo.Conv(1, 8, kernel=3, pad=1, gain=2.0), zoo.BatchNorm(8), zoo.Relu()
    network = zoo.Chain(*convolution, zoo.FlatDense(512, 10, channels=8))
    dlbench.fit(network, DIGITS, recipe=Recipe(optimizers.Sgd(0.05)), epochs=2, seeds=2)
"""
    )
    outcome.assert_outcomes(passed=3)
    first, *others = (result["training"] for result in project.results.values())
    assert first["accuracy"] > 0.85
    assert first["curves"][0]["first_losses"] != first["curves"][1]["first_losses"]
    for other in others:
        for ours, theirs in zip(first["curves"], other["curves"], strict=True):
            assert len(ours["first_losses"]) == 20
            assert theirs["first_losses"] == pytest.approx(ours["first_losses"], abs=1e-3)


def test_tensorflow_is_not_reseeded_inside_the_clock(project):
    """That empties its kernel cache, and the next step takes 50 ms longer."""
    project.run(
        IMPORTS
        + """
@pytest.mark.dlbench(frameworks="tensorflow")
def test_it(dlbench, monkeypatch):
    from pytest_dlbench import frameworks
    from pytest_dlbench.benchmark.training.learner import StepLearner

    events, step = [], StepLearner.step
    monkeypatch.setattr(frameworks.load("tensorflow"), "seed", lambda _: events.append("seed"))
    monkeypatch.setattr(StepLearner, "step", lambda *given: events.append("step") or step(*given))
    dlbench.fit(zoo.Chain(zoo.FlatDense(64, 10, channels=1)), DIGITS, epochs=2, epoch_size=64)
    assert events[events.index("step") :] == ["step", "step"]
"""
    ).assert_outcomes(passed=1)


def test_the_curve_is_that_of_a_plain_torch_loop(project):
    project.run(
        IMPORTS
        + """
def test_it(dlbench):
    model = mlp()
    recipe = Recipe(optimizers.Adam(0.01))
    order = samplers.in_order
    found = dlbench.fit(model, DIGITS, recipe=recipe, batch=479, epochs=2, sampler=order)
    train, test = DIGITS.load(datasets.Wanted((1, 8, 8), False, 10))
    (x, y), (test_x, test_y) = (map(torch.tensor, s.read(range(s.size))) for s in (train, test))
    adam, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for batch, labels in [*zip(x.split(479), y.split(479))] * 2:
        adam.zero_grad()
        (loss := F.cross_entropy(model(batch), labels)).backward()
        losses.append(loss.item())
        adam.step()
    [curve] = found.training.curves
    assert curve.first_losses == pytest.approx(losses)
    last, logits = curve.epochs[-1], model(test_x).detach()
    assert last.accuracy == pytest.approx((logits.argmax(1) == test_y).float().mean().item())
    assert last.test_loss == pytest.approx(F.cross_entropy(logits, test_y).item(), rel=1e-5)
"""
    ).assert_outcomes(passed=1)


def test_models_as_users_write_them(project):
    project.run(
        IMPORTS
        + """
def test_a_factory_with_a_shared_part_starts_each_seed_afresh(dlbench):
    model = mlp(torch.nn.BatchNorm1d(64))
    found = dlbench.fit(lambda: model, DIGITS, seeds=3, sampler=samplers.in_order).training
    assert len({curve.first_losses[0] for curve in found.curves}) == 1

def test_integer_samples_are_tokens(dlbench):
    x = torch.randint(50, (200, 6))
    model = torch.nn.Sequential(torch.nn.EmbeddingBag(50, 8), torch.nn.Linear(8, 2))
    dlbench.fit(model, datasets.arrays(x, x[:, :1] % 2))

def test_each_token_may_have_a_label(dlbench):
    x = torch.randint(20, (200, 6))
    model, recipe = torch.nn.Embedding(20, 20), Recipe(optimizers.Adam(0.5))
    dlbench.fit(model, datasets.arrays(x, x, x, x), recipe=recipe, epochs=9, target=1, seeds=1)
"""
    ).assert_outcomes(passed=3)


def test_what_fails_a_run_leaves_no_number(project):
    outcome = project.run(
        IMPORTS
        + """
class Planted(torch.nn.Module):
    forward = staticmethod(Wrong.apply)

def test_gradient(dlbench):
    dlbench.fit(mlp(torch.nn.Linear(64, 64), Planted()), DIGITS)

def test_optimizer(dlbench):
    wrong = Recipe(lambda p: torch.optim.Adam(p, betas=(0.9, 0.9)), reference=optimizers.Adam())
    dlbench.fit(mlp, DIGITS, recipe=wrong)

def test_target(dlbench):
    dlbench.fit(mlp, DIGITS, target=0.999)

def test_diverges(dlbench):
    dlbench.fit(mlp(torch.nn.Linear(64, 64)), DIGITS, recipe=Recipe(optimizers.Sgd(1e3)), epochs=3)

def test_nothing_to_learn(dlbench):
    dlbench.fit(mlp, datasets.synthetic(shape=[64]), target=0.5)

def test_too_many_classes(dlbench):
    dlbench.fit(mlp, datasets.arrays(torch.zeros(11, 64), range(11)))

@pytest.mark.dlbench(models="lstm")
def test_unsuited(dlbench, dl_model):
    dlbench.fit(dl_model, DIGITS)

@pytest.mark.dlbench(phases="forward")
def test_phase(dlbench):
    dlbench.fit(mlp, DIGITS)
"""
    )
    outcome.assert_outcomes(failed=8)
    outcome.stdout.fnmatch_lines(
        [
            "gradient of * is wrong*",
            "the update of tensor * is wrong*",
            "Seed 0 missed the target of 99.9% test accuracy on digits in 1 epoch*",
            "Training diverged*",
            "Synthetic data has nothing to learn*",
            "arrays has 11 classes, and the model 10 outputs*",
            "The model takes tokens of 8, and digits has samples of 1×8×8*",
            '*needs @pytest.mark.dlbench(phases="train")*',
        ]
    )
    assert not project.entries


def test_dl_data_chooses_the_tests_and_synthetic_data_keeps_the_network(project):
    source = (
        IMPORTS
        + """
@pytest.mark.dlbench(models=["alexnet_cifar", "lstm"])
def test_any(dlbench, dl_model, dl_data):
    dlbench.fit(dl_model, dl_data, epoch_size=16)

@pytest.mark.dlbench(data=["digits", "mnist"])
def test_some(dlbench, dl_data): ...

def test_none(dlbench): ...
"""
    )
    cell = "torch-cpu-fp32-train]"
    assert project.ids(source) == [
        f"test_any[alexnet_cifar-digits-{cell}",
        f"test_some[digits-{cell}",
        f"test_none[{cell}",
    ]
    assert project.ids(None, "--dl-data=pydoc") == [f"test_any[lstm-pydoc-{cell}"]
    refused = project.run(None, "--dl-data=pydoc", "--dl-model=alexnet_cifar")
    assert refused.ret == pytest.ExitCode.USAGE_ERROR
    project.run(None, "--dl-data=synthetic").assert_outcomes(passed=2)
    results = list(project.results.values())
    assert [result["parameters"] for result in results] == [85_098, 6_180_624]
    assert all("accuracy" in result["training"]["missing"] for result in results)
