import gzip
import io
import os
import pickle
import struct
import tarfile

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fedveil_core.config import build_config
from fedveil_core.data.sets import cifar, diabetes
from fedveil_core.data.sources import load_dataset
from fedveil_core.data.splits import split_rows
from fedveil_core.errors import InputError

IMAGES = np.random.default_rng(0).integers(0, 256, (60, 3, 32, 32), np.uint8)
LABELS = np.arange(60, dtype=np.uint8) % 10
BATCHES = [f"data_batch_{number}" for number in range(1, 6)] + ["test_batch"]


def load(name, path):
    return load_dataset(build_config({"data": {"name": name, "path": path}}).data)


def save(path, files):
    """Write `files` as a folder, or as an archive if `path` is named like one."""
    if ".tar" in path.name:
        with tarfile.open(path, f"w:{path.suffix[1:]}") as archive:
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        return path
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content)
    return path


def idx(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


MNIST = {
    "train-images.idx3-ubyte": idx(IMAGES[:50, 0]),
    "train-labels-idx1-ubyte.gz": gzip.compress(idx(LABELS[:50])),
    "t10k-images-idx3-ubyte.gz": gzip.compress(idx(IMAGES[50:, 0])),
    "t10k-labels-idx1-ubyte.gz": idx(LABELS[50:]),
}


def test_mnist_keeps_its_official_test_split(tmp_path):
    found = load("mnist", save(tmp_path / "mnist", MNIST))
    assert (found.values == IMAGES[:, :1]).all() and (found.labels == LABELS).all()
    assert sorted(split_rows(found, build_config({"data.name": "mnist"}).data, 0).test) == list(range(50, 60))


def test_mnists_test_pair_is_enough(tmp_path):
    found = load("mnist", save(tmp_path / "mnist", {name: MNIST[name] for name in MNIST if "t10k" in name}))
    assert (len(found.labels), found.test_start) == (10, None) and "alone" in found.notes[0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"train-images.idx3-ubyte": idx(IMAGES[:50, 0])[:-1]}, "damaged: its length"),
        ({"train-images.idx3-ubyte": b"<html>Not found</html>"}, "damaged: its header"),
        ({"t10k-images-idx3-ubyte.gz": MNIST["t10k-images-idx3-ubyte.gz"][:-20]}, r"ubyte\.gz is damaged"),
        ({"t10k-labels-idx1-ubyte.gz": idx(LABELS[:9])}, "has 10 images, and .* has 9 labels"),
        ({"t10k-labels-idx1-ubyte.gz": None}, "but not t10k-labels"),
    ],
)
def test_a_damaged_mnist_file_is_named(tmp_path, change, cause):
    files = {name: content for name, content in (MNIST | change).items() if content}
    with pytest.raises(InputError, match=cause):
        load("mnist", save(tmp_path / "mnist", files))


def binary(images, labels):
    return np.column_stack([labels, images.reshape(len(images), -1)]).tobytes()


def python2(images, labels):
    """The opcodes with which Python 2 wrote the official batches."""
    shape = b"K" + bytes([len(images)]) + b"M\x00\x0c\x86"
    return (
        b"\x80\x02}q\x01(U\x0bbatch_labelq\x02U\x05batchq\x03U\x06labelsq\x04]q\x05("
        + b"".join(b"K" + bytes([label]) for label in labels)
        + b"eU\x04dataq\x06cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\n"
        + b"K\x00\x85U\x01b\x87R(K\x01"
        + shape
        + b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNN"
        + b"J\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T"
        + struct.pack("<I", images.size)
        + images.tobytes()
        + b"tbu."
    )


def python3(images, labels):
    by_column = np.asfortranarray(images.reshape(len(images), -1))
    return pickle.dumps(
        {b"data": by_column, b"labels": labels.tolist(), b"filenames": [b"a.png"]}, protocol=4
    )


def batches(write):
    suffix = ".bin" if write is binary else ""
    parts = zip(BATCHES, np.split(IMAGES, 6), np.split(LABELS, 6), strict=True)
    return {f"cifar-10-batches/{name}{suffix}": write(x, y) for name, x, y in reversed(list(parts))}


def pictures(kind):
    files = {"train/cat/.DS_Store": b"junk", "README.md": b"text"}
    for at, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        Image.fromarray(image.transpose(1, 2, 0)).save(buffer := io.BytesIO(), kind)
        files[f"{'train' if at < 50 else 'test'}/{cifar.CLASSES[label]}/{at:02}.{kind}"] = buffer.getvalue()
    return files


@pytest.mark.parametrize("name", ["folder", "cifar.tar.gz"])
@pytest.mark.parametrize("write", [binary, python2, python3])
def test_cifars_official_batches_are_read(tmp_path, write, name):
    found = load("cifar10", save(tmp_path / name, batches(write)))
    assert (found.values == IMAGES).all() and (found.labels == LABELS).all()
    assert (found.test_start, found.notes) == (50, ())


def test_a_pickle_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    files = batches(python2) | {"cifar-10-batches/test_batch": pickle.dumps(Trap())}
    with pytest.raises(InputError, match="test_batch is damaged"):
        load("cifar10", save(tmp_path / "cifar.tar.gz", files))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["folder", "cifar.tar.xz"])
def test_image_folders_are_read_and_jpeg_is_called_lossy(tmp_path, name):
    found = load("cifar10", save(tmp_path / name, pictures("png")))
    order = np.lexsort([LABELS, np.arange(60) >= 50])
    assert (found.values == IMAGES[order]).all() and (found.labels == LABELS[order]).all()
    assert (found.test_start, found.notes) == (50, ())
    assert "lossy JPEG" in load("cifar10", save(tmp_path / f"j-{name}", pictures("jpeg"))).notes[0]


def test_decoded_images_are_cached_and_a_damaged_cache_is_rebuilt(tmp_path, cache, monkeypatch):
    archive = save(tmp_path / "a.tar.xz", pictures("png"))
    expected = load("cifar10", archive).values
    (stored,) = cache.rglob("*.npz")
    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", None)
        assert (load("cifar10", archive.rename(tmp_path / "b.tar.xz")).values == expected).all()
    content = bytearray(stored.read_bytes())
    content[len(content) // 2] ^= 1
    stored.write_bytes(content)
    assert (load("cifar10", (tmp_path / "b.tar.xz").rename(tmp_path / "c.tar.xz")).values == expected).all()


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"notes.txt": b"text"}, "does not hold CIFAR-10"),
        ({"train/cat/1.jpg": b"junk"}, r"train/cat/1\.jpg is damaged"),
        ({"train/unicorn/1.jpg": b"junk"}, '"unicorn" is not a class'),
        ({"test_batch.bin": b"\0" * 3073, "data_batch_1.bin": b"\0" * 3073}, "lacks data_batch_2"),
        ({"test_batch.bin": b"\0" * 3073, "data_batch_1.bin": b"\0" * 100}, "data_batch_1 is damaged"),
    ],
)
def test_a_wrong_cifar_folder_names_the_cause(tmp_path, files, cause):
    with pytest.raises(InputError, match=cause):
        load("cifar10", save(tmp_path / "folder", files))


@pytest.mark.parametrize("flip", [False, True])
def test_a_cut_or_altered_archive_is_refused(tmp_path, flip):
    archive = save(tmp_path / "cifar.tar.gz", batches(binary))
    content = bytearray(archive.read_bytes())
    content[50_000] ^= 1
    archive.write_bytes(content if flip else content[:40_000])
    with pytest.raises(InputError, match=r"cifar\.tar\.gz.*Download it again"):
        load("cifar10", archive)


def test_the_full_diabetes_survey_is_balanced(tmp_path, monkeypatch):
    monkeypatch.setattr(diabetes, "_FULL_SURVEY_ROWS", 100)
    frame = pd.DataFrame({"ID": range(100), diabetes.LABEL: [1] * 14 + [0] * 86})
    frame.assign(**dict.fromkeys(diabetes.COLUMNS, frame["ID"])).to_csv(tmp_path / "data.csv", index=False)
    found = load("diabetes", tmp_path / "data.csv")
    assert found.values.shape == (28, 21) and found.labels.sum() == 14
    assert ((found.values[:, 0] < 14) == found.labels).all()


def test_the_diabetes_file_reads_as_pandas_reads_it(real_data):
    path = real_data("diabetes_binary_5050split_health_indicators_BRFSS2015.csv.gz")
    found, frame = load("diabetes", path), pd.read_csv(path)
    assert (found.labels == frame.pop("Diabetes_binary")).all()
    assert list(found.columns) == list(frame.columns) and (found.values == frame.to_numpy()).all()
