"""One workload in every framework and mode, timed in alternation."""

import pytest

from pytest_dlbench import Input, zoo

_WHY = "TensorFlow's CPU convolutions sum gradients in half precision, and fail the check"
_NARROW = {
    f"{model}-tensorflow-cpu-{precision}": _WHY
    for model in zoo.MODELS.keys() - {"fcn5", "lstm", "gpt2", "llama", "moe"}
    for precision in ("fp16", "bf16", "autocast")
}
_WITH_MOE = pytest.mark.dlbench(by_default=["llama-fp32-decode", "moe-fp32-decode"])

pytestmark = pytest.mark.dlbench(
    frameworks="all",
    contest=True,
    phases=["forward", "train"],
    forward_only=_NARROW,
)


@pytest.mark.dlbench(modes="all", phases="forward")
def test_dispatch(dlbench):
    """So little work that the time is the framework's own."""
    dlbench(zoo.Add(), Input(4), Input(4))


@pytest.mark.dlbench(modes="all", precisions=["all", "autocast"], by_default=["alexnet_cifar-fp32"])
def test_modes(dlbench, dl_model):
    dlbench(dl_model)


@pytest.mark.dlbench(
    models=["vgg16", "resnet50", "resnet152"],
    precisions=["fp32", "fp16"],
    by_default=["resnet50-fp32"],
)
def test_deepbench(dlbench, dl_model):
    """deepbench's table, with each framework in its usual mode."""
    dlbench(dl_model)


@pytest.mark.dlbench(
    models="decoders",
    phases=["prefill", "decode"],
    precisions=["all", "autocast"],
    by_default=["llama-fp32-decode"],
)
@pytest.mark.parametrize("depth", [0, pytest.param(1, marks=_WITH_MOE)], ids=["short", "long"])
def test_generation(dlbench, dl_model, dl_size, depth):
    """One prompt, and the token after it, with each framework in its usual mode."""
    length = dl_size.pick((8, 128), (128, 4096))[depth]
    dlbench(dl_model.with_batch(1).with_prompt(length))
