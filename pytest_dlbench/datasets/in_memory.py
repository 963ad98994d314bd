"""Data that needs no file of the user's."""

import math
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

from pytest_dlbench.adapter import Array, Shape
from pytest_dlbench.datasets.data import Data, Split, Splits, Wanted, standardised
from pytest_dlbench.errors import DlbenchError, NotInstalled

_DIGIT_SIDE = 8
_NO_DIGITS = (
    "The digits come with scikit-learn, which is not installed. "
    'It is in the extra `digits`: pip install "pytest-dlbench[digits]"'
)
# Synthetic inputs repeat after this many elements, so that a large epoch takes no memory.
_POOL = 2**24


def digits() -> Data:
    """scikit-learn's 1,797 handwritten digits of 8×8 pixels, enlarged to the model's input.

    They are Alpaydin and Kaynak's, from the UCI repository. Every fifth is kept for testing. This
    needs the extra `digits`, and raises a `DlbenchError` without it.
    """
    require_digits()
    return digits_on_demand()


def digits_are_installed() -> bool:
    """This does not import scikit-learn, which takes a second."""
    try:
        return find_spec("sklearn") is not None
    except ImportError:
        return False


def require_digits() -> None:
    if not digits_are_installed():
        raise NotInstalled(_NO_DIGITS)


@cache
def _digits() -> tuple[Array, Array]:
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise NotInstalled(_NO_DIGITS) from None
    loaded = load_digits()
    return loaded.images[:, None], loaded.target.astype(np.int64)


def _as_image(shape: Shape) -> Shape | None:
    """The channels, height and width that a digit is enlarged to. A flat sample is a square."""
    if len(shape) == 1 and (side := math.isqrt(shape[0])) ** 2 == shape[0]:
        shape = (1, side, side)
    return tuple(shape) if len(shape) == 3 and min(shape[1:]) >= _DIGIT_SIDE else None


def digits_on_demand() -> Data:
    """`digits`, which raises only when it is loaded, so that a test of it is still collected."""

    def load(wanted: Wanted) -> Splits:
        images, labels = _digits()
        held_out = np.arange(len(labels)) % 5 == 0
        channels, *sides = _as_image(wanted.shape) or ()
        rows, columns = (np.arange(side) * _DIGIT_SIDE // side for side in sides)

        def enlarged(batch: Array) -> Array:
            larger = batch[:, :, :, columns][:, :, rows].repeat(channels, axis=1)
            return larger.reshape(len(batch), *wanted.shape)

        train, test = ((images[part], labels[part]) for part in (~held_out, held_out))
        return standardised(train, test, enlarged)

    def fits(shape: Shape) -> bool:
        return _as_image(shape) is not None

    return Data("digits", "images", load, (1, _DIGIT_SIDE, _DIGIT_SIDE), fits, classes=10)


def synthetic(samples: int = 2048, *, shape: Sequence[int] | None = None) -> Data:
    """Random inputs and labels, in whatever shape the model takes. There is nothing to learn.

    `shape` is one sample's, for a model that does not state it.
    """
    if not (isinstance(samples, int) and samples > 0):
        raise DlbenchError(f"synthetic({samples!r}): give the number of samples.")

    def load(wanted: Wanted) -> Splits:
        rng = np.random.default_rng(0)
        count = max(min(samples, _POOL // math.prod(wanted.shape)), 1)
        if wanted.tokens:
            x, y = rng.integers(wanted.outputs, size=(2, count, *wanted.shape))
            return Split(samples, lambda at: (x[at % count], y[at % count])), None
        pool = rng.standard_normal((count, *wanted.shape), np.float32)
        labels = rng.integers(wanted.outputs, size=samples)
        return Split(samples, lambda at: (pool[at % count], labels[at]), labels), None

    own = tuple(shape) if shape else None
    return Data("synthetic", "synthetic", load, own, fits=lambda _: True, classes=None)


def arrays(x: Any, y: Any, test_x: Any = None, test_y: Any = None, *, name: str = "arrays") -> Data:
    """The user's own samples, as the model takes them, and their classes, numbered from 0."""
    splits = [_checked(x, y)]
    if test_x is not None or test_y is not None:
        splits.append(_checked(test_x, test_y))
    own = splits[0][0].shape[1:]
    if splits[-1][0].shape[1:] != own:
        raise DlbenchError("arrays: the test samples have another shape than the training ones.")

    def split(inputs: Array, labels: Array) -> Split:
        return Split(
            len(labels), lambda at: (inputs[at], labels[at]), labels if labels.ndim == 1 else None
        )

    def load(wanted: Wanted) -> Splits:
        train = split(*splits[0])
        test = split(*splits[1]) if len(splits) > 1 else None
        return train, test

    classes = max(int(labels.max()) for _, labels in splits) + 1
    tokens = splits[0][0].dtype.kind == "i"
    vocabulary = max(int(inputs.max()) for inputs, _ in splits) + 1 if tokens else None
    return Data(name, "arrays", load, own, lambda shape: tuple(shape) == own, classes, vocabulary)


def _checked(x: Any, y: Any) -> tuple[Array, Array]:
    """Signed integers are tokens. Anything else, such as uint8 pixels, becomes fp32 unscaled."""
    inputs, labels = np.asarray(x), np.asarray(y)
    inputs = inputs.astype(np.int64 if inputs.dtype.kind == "i" else np.float32, copy=False)
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    if labels.dtype.kind not in "iu" or not labels.size or labels.min() < 0:
        raise DlbenchError("arrays: labels are whole numbers from 0.")
    if labels.ndim != 1 and labels.shape != inputs.shape[:2]:
        raise DlbenchError(
            f"arrays: labels of shape {labels.shape} are not one for each sample, or each token."
        )
    if inputs.dtype.kind == "i" and inputs.size and inputs.min() < 0:
        raise DlbenchError("arrays: integers are taken for tokens, from 0. Give others as floats.")
    if inputs.ndim < 2 or len(inputs) != len(labels):
        raise DlbenchError(f"arrays: {len(labels)} labels, for samples of shape {inputs.shape}.")
    if not np.isfinite(inputs).all():
        raise DlbenchError("arrays: the samples hold NaN or infinity.")
    return inputs, labels.astype(np.int64)
