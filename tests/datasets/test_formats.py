"""Each format is read to the right pixels and labels, from files in its shape."""

import gzip
import io
import pickle

import numpy as np
import pytest

from pytest_dlbench import DlbenchError, datasets
from pytest_dlbench.datasets import Wanted

RNG = np.random.default_rng(0)
GREY, COLOUR = (
    RNG.integers(256, size=(12, 28, 28), dtype="u1"),
    RNG.integers(256, size=(12, 3072), dtype="u1"),
)
LABELS = np.arange(12, dtype="u1") % 10


def whole(data, shape=None, outputs=1000):
    splits = data.load(Wanted(shape or data.shape, data.kind == "tokens", outputs))
    return [split.read(np.arange(split.size)) for split in splits if split]


def assert_same_pixels(got, original):
    flat = original.reshape(got.shape).astype(float)
    assert np.corrcoef(got.ravel(), flat.ravel())[0, 1] == pytest.approx(1)


def write_idx(folder, suffix=""):
    folder.mkdir(parents=True)
    for split, part in ("train", slice(8)), ("t10k", slice(8, None)):
        for kind, array in ("images-idx3", GREY[part]), ("labels-idx1", LABELS[part]):
            content = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            pack = gzip.compress if suffix else bytes
            (folder / f"{split}-{kind}-ubyte{suffix}").write_bytes(pack(content + array.tobytes()))


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_mnist_as_torchvision_leaves_it(tmp_path, suffix):
    write_idx(tmp_path / "MNIST/raw", suffix)
    (x, y), (_, test_y) = whole(datasets.mnist(tmp_path), (784,))
    assert_same_pixels(x, GREY[:8])
    assert (x.shape, y.tolist(), test_y.tolist()) == ((8, 784), [*range(8)], [8, 9, 0, 1])
    assert abs(x.mean()) + abs(x.std() - 1) < 1e-3


def test_mnist_and_fashion_mnist_are_not_taken_for_one_another(tmp_path):
    write_idx(tmp_path / "a/FashionMNIST/raw")
    write_idx(tmp_path / "b/MNIST/raw")
    assert len(whole(datasets.named("Fashion-MNIST=a", tmp_path))[0][1]) == 8
    for text in "mnist=a", "fashion_mnist=b":
        with pytest.raises(DlbenchError, match="does not hold"):
            datasets.named(text, tmp_path)


def test_mnist_as_keras_leaves_it(tmp_path):
    np.savez(tmp_path / "mnist", x_train=GREY, y_train=LABELS, x_test=GREY[:2], y_test=LABELS[:2])
    assert_same_pixels(whole(datasets.mnist(tmp_path / "mnist.npz"))[0][0], GREY)


def test_a_file_that_is_cut_short_is_named(tmp_path):
    write_idx(tmp_path / "data")
    file = tmp_path / "data/t10k-images-idx3-ubyte"
    file.write_bytes(file.read_bytes()[:-5])
    with pytest.raises(DlbenchError, match="t10k-images-idx3-ubyte is damaged"):
        whole(datasets.mnist(tmp_path))


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


@pytest.mark.parametrize("protocol", ["binary", 2, 4, 5])
@pytest.mark.parametrize("classes", [10, 100])
def test_cifar(tmp_path, classes, protocol):
    labels = (np.arange(12) * 9 % classes).tolist()
    names = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    for name in names if classes == 10 else ["train", "test"]:
        if protocol == "binary":
            columns = [[7] * 12] * (classes == 100) + [labels, COLOUR]
            np.column_stack(columns).astype("u1").tofile(tmp_path / f"{name}.bin")
        else:
            key = b"labels" if classes == 10 else b"fine_labels"
            batch = {key: labels, b"coarse_labels": [7] * 12, b"data": COLOUR, b"x": Trap()}
            (tmp_path / name).write_bytes(pickle.dumps(batch, protocol))
    train, (x, y) = whole(datasets.named(f"CIFAR-{classes}={tmp_path}"))
    assert_same_pixels(x, COLOUR)
    assert (x.shape, y.tolist()) == ((12, 3, 32, 32), labels)
    assert len(train[1]) == (60 if classes == 10 else 12)


def test_ptb_labels_each_word_with_the_next(tmp_path):
    (tmp_path / "ptb.train.txt").write_text(" a b a \r\n\r\n c a b \r\n", encoding="utf-8-sig")
    (tmp_path / "ptb.valid.txt").write_text("b zebra a\n")
    (x, y), (test_x, _) = whole(datasets.ptb(tmp_path), (3,), outputs=10)
    assert (x.tolist(), y.tolist()) == ([[0, 1, 0], [2, 3, 0]], [[1, 0, 2], [3, 0, 1]])
    assert test_x.tolist() == [[1, 9, 0]]


def picture(colour, kind="PNG"):
    file = io.BytesIO()
    pytest.importorskip("PIL.Image").new("RGB", (40, 30), colour).save(file, kind)
    return file.getvalue()


@pytest.mark.parametrize("parts", [[""], ["train", "val"]])
def test_an_image_folder(tmp_path, parts):
    for part, colour, index in (
        (p, c, i) for p in parts for c in ("blue", "red") for i in range(10)
    ):
        (tmp_path / part / colour).mkdir(parents=True, exist_ok=True)
        (tmp_path / part / colour / f"{index}.PNG").write_bytes(picture(colour))
        (tmp_path / part / colour / "._junk.png").write_text("no picture")
    splits = whole(datasets.image_folder(tmp_path), (3, 8, 8))
    assert [len(y) for _, y in splits] == ([20, 20] if parts[0] else [18, 2])
    for x, y in splits:
        assert (x.mean((2, 3)).argmax(1) == 2 - 2 * y).all()


def test_16_bit_pictures_keep_their_shades(tmp_path):
    for shade in 5000, 60000:
        (tmp_path / str(shade)).mkdir()
        deep = pytest.importorskip("PIL.Image").fromarray(np.full((9, 9), shade, np.uint16))
        deep.save(tmp_path / str(shade) / "a.png")
    [(x, _)] = whole(datasets.image_folder(tmp_path), (1, 4, 4))
    assert (x.mean((1, 2, 3)) * 58 + 115).round().tolist() == [19, 234]


def test_imagenet_records_that_tensorflow_wrote(tmp_path):
    train = pytest.importorskip("tensorflow").train
    writer = pytest.importorskip("tensorflow").io.TFRecordWriter
    for name in "train-00000-of-00002", "train-00001-of-00002", "validation-00000-of-00001":
        with writer(str(tmp_path / name)) as shard:
            for label, colour in (1, "red"), (1000, "blue"):
                encoded = train.BytesList(value=[picture(colour, "JPEG")])
                features = {
                    "image/encoded": train.Feature(bytes_list=encoded),
                    "image/class/label": train.Feature(int64_list=train.Int64List(value=[label])),
                }
                example = train.Example(features=train.Features(feature=features))
                shard.write(example.SerializeToString())
    (x, y), (_, test_y) = whole(datasets.imagenet(tmp_path), (3, 16, 16))
    assert (y.tolist(), test_y.tolist()) == ([1, 0, 1, 0], [1, 0])
    assert x.mean((2, 3)).argmax(1).tolist() == [0, 2, 0, 2]
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
    with pytest.raises(DlbenchError, match="cut short"):
        whole(datasets.imagenet(tmp_path))


def test_digits_are_enlarged_and_their_splits_are_apart():
    (x, y), (test_x, _) = whole(datasets.digits())
    (large, large_y), _ = whole(datasets.digits(), (3, 32, 32))
    assert (len(x), len(test_x)) == (1437, 360)
    assert not {row.tobytes() for row in x} & {row.tobytes() for row in test_x}
    assert (large[:, 2:, 1::4, 3::4] == x).all()
    assert (large_y == y).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mnist", "mnist=PATH"),
        ("mnist=nowhere", "There is no"),
        ("mnst=.", "Did you mean 'mnist'"),
        ("digits=.", "takes no path"),
        *((f"{name}=.", "holds no|needs|has no") for name in ("cifar10", "ptb", "image_folder")),
    ],
)
def test_data_that_is_not_there_is_never_replaced(tmp_path, text, message):
    with pytest.raises(DlbenchError, match=message):
        datasets.named(text, tmp_path)
