"""Whether models learn, and how soon. `--dl-data` chooses the data."""

import pytest

from pytest_dlbench import Recipe, optimizers, zoo

# For each data set: the test accuracy to reach, the most epochs that may take, and the batch.
GOALS = {
    "digits": (0.95, 30, 32),
    "mnist": (0.98, 20, 64),
    "fashion_mnist": (0.88, 20, 64),
    "cifar10": (0.65, 30, 128),
    "cifar100": (0.30, 30, 128),
}


def small_convnet(channels, side, classes):
    parts = []
    for inputs, outputs in (channels, 16), (16, 32):
        convolution = zoo.Conv(inputs, outputs, kernel=3, pad=1, gain=2.0)
        parts += [convolution, zoo.Relu(), zoo.MaxPool(kernel=2, stride=2)]
    return zoo.Chain(*parts, zoo.FlatDense(32 * (side // 4) ** 2, classes, channels=32))


@pytest.mark.dlbench(frameworks=["torch", "tensorflow", "jax"], phases="train", data=list(GOALS))
def test_time_to_accuracy(dlbench, dl_data):
    target, epochs, batch = GOALS[dl_data.name]
    network = small_convnet(*dl_data.shape[:2], dl_data.classes)
    recipe = Recipe(optimizers.Adam(0.002))
    dlbench.fit(network, dl_data, recipe=recipe, batch=batch, epochs=epochs, target=target)
