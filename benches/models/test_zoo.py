"""Whole models: their speed, their latency at batch 1, and how both change with the batch."""

import pytest

from pytest_dlbench import zoo

_WHY = "TensorFlow's CPU convolutions sum gradients in half precision, and fail the check"
_NARROW = {
    f"{model}-tensorflow-cpu-{precision}": _WHY
    for model in zoo.MODELS.keys() - {"fcn5", "lstm", "gpt2", "llama", "moe"}
    for precision in ("fp16", "bf16", "autocast")
}
_WITH_MOE = pytest.mark.dlbench(by_default=["llama-torch-fp32", "moe-torch-fp32"])

pytestmark = pytest.mark.dlbench(
    frameworks="all",
    precisions=["all", "autocast"],
    forward_only=_NARROW,
)


@pytest.mark.dlbench(
    phases="all",
    by_default=[
        "alexnet_cifar-fp32",
        "fcn5-fp32",
        "lstm-fp32",
        "resnet18-torch-fp32",
        "resnet18-tensorflow-fp32",
        "resnet50-torch-fp32",
        "vit-torch-fp32",
        "llama-torch-fp32",
        "moe-torch-fp32",
        "alexnet_cifar-torch-fp16",
        "resnet56-torch-bf16",
        "alexnet_cifar-torch-autocast",
    ],
)
def test_model(dlbench, dl_model):
    dlbench(dl_model)


@pytest.mark.dlbench(phases="forward", by_default=["resnet18-fp32"])
def test_latency(dlbench, dl_model):
    dlbench(dl_model.with_batch(1), percentiles=True)


@pytest.mark.dlbench(
    phases=["forward", "train"], by_default=["alexnet_cifar-torch-fp32"], may_run_out_of_memory=True
)
@pytest.mark.parametrize("step", range(5), ids="step{}".format)
def test_batch_sweep(dlbench, dl_model, dl_size, step):
    """From 2 to 32 at the quick size, and from 4 to 1024 at the full one."""
    dlbench(dl_model.with_batch(dl_size.pick(2, 4) ** (step + 1)))


@pytest.mark.dlbench(
    models="decoders",
    phases=["prefill", "decode"],
    by_default=["llama-torch-fp32"],
    may_run_out_of_memory=True,
)
@pytest.mark.parametrize(
    "depth", [0, 1, pytest.param(2, marks=_WITH_MOE)], ids=["short", "medium", "long"]
)
def test_generation(dlbench, dl_model, dl_size, depth, pytestconfig):
    """One prompt, and the token after it."""
    length = dl_size.pick((8, 32, 128), (128, 512, 4096))[depth]
    if dl_model.takes_dl_input and (shape := pytestconfig.getoption("dl_input")):
        if depth > 0:
            pytest.skip("--dl-input gives one length of prompt, which runs as 'short'")
        length = shape[0]
    dlbench(dl_model.with_batch(1).with_prompt(length))


@pytest.mark.dlbench(
    phases="train", data="named", by_default=["alexnet_cifar-fp32", "fcn5-fp32", "lstm-fp32"]
)
def test_epochs(dlbench, dl_model, dl_data, dl_size):
    """Two epochs with the model's own recipe, on the data that `--dl-data` names."""
    model = dl_model.with_classes(100) if dl_data.name == "cifar100" else dl_model
    dlbench.fit(model, dl_data, epochs=2, epoch_size=dl_size.pick(512, None))
