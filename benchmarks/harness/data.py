"""Data sets, read from a folder or downloaded, and checked against their hashes."""

import gzip
import hashlib
import sysconfig
import zlib
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import numpy as np

Split = dict[str, np.ndarray]
"""Arrays with one example a row."""

MNIST_URL = "https://storage.googleapis.com/cvdf-datasets/mnist/"
MULTI30K_URL = (
    "https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/tok/"
)
CIFAR_URL = "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz"
CIFAR_RECORD = 2 + 3 * 32 * 32

# Of the decompressed bytes, but for CIFAR's archive. CIFAR's subsets are hashed with their records sorted.
SHA256 = {
    "train-images-idx3-ubyte": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "train-labels-idx1-ubyte": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    "t10k-images-idx3-ubyte": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "t10k-labels-idx1-ubyte": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    "train.lc.norm.tok.de": "cb5a23529b65ec2061f1dc446192a9c37382b63cc75f81a0be59d34894b3a505",
    "train.lc.norm.tok.en": "08925f8e0572bcd5a006702fc5fe20e2d77c6917d4eebd576fc20de6693c2119",
    "val.lc.norm.tok.de": "97232bd273eceb7207f689527386a97e4be2616b18ada47576bdaf96c8ae1f00",
    "val.lc.norm.tok.en": "46573ce391ae227f1c72f873392436a20ef18e0a6d518098cfbd70b77c8572ec",
    "test_2016_flickr.lc.norm.tok.de": "c6a33d39d48f9f510de147651316cd9d918e09ad0219df734a2f16b6baccacc4",
    "test_2016_flickr.lc.norm.tok.en": "5b7f32627cf99eced828311b955dae9800bb52bc8b91cf8b6526829e605b29d2",
    "cifar-100-binary.tar.gz": "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
    "train.bin": "1c07ebd85290b507b23af76f5a3ebe592728fc174b86b6a4d84a90bd949007f5",
    "test.bin": "65db016f8ef22658649dfb27695e379dbaaf075f5ac6dc2916538b76493a0b7e",
}


class DataError(SystemExit):
    """A file is missing or damaged. The program ends with the message, and no traceback."""


def _download(url: str) -> Path:
    """Fetches the file, and unpacks it if it is an archive. Returns the folder that holds it."""
    import pooch  # Only here, so that the benchmarks which download nothing run without it.

    name, folder = url.rsplit("/", 1)[1], pooch.os_cache("adablock")
    known, processor = (SHA256[name], pooch.Untar()) if name.endswith(".tar.gz") else (None, None)
    try:
        pooch.retrieve(url, known, name, folder, processor, progressbar=True)
    except (OSError, ValueError) as error:
        raise DataError(f"Could not download {url} ({error}). Pass --data with a folder that holds it.") from error
    return folder


def _read(folder: Path, name: str) -> tuple[Path, bytes]:
    """The file of this name, gzipped or not, at any depth in the folder."""
    path = next((path for suffix in ("", ".gz") for path in sorted(folder.rglob(name + suffix))), None)
    if path is None:
        raise DataError(f"Neither {name} nor {name}.gz is in {folder}. Without --data, it is downloaded.")
    try:
        return path, gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} is damaged ({error}). Delete it and fetch it again.") from error


def _check(path: Path, content: bytes, name: str) -> bytes:
    if hashlib.sha256(content).hexdigest() != SHA256[name]:
        raise DataError(f"{path} is damaged: its SHA-256 is not the expected one. Delete it and fetch it again.")
    return content


def _load(folder: Path | None, name: str, url: str) -> bytes:
    return _check(*_read(folder or _download(url), name), name)


def _hold_out(train: Split, count: int) -> tuple[Split, Split]:
    return {key: x[:-count] for key, x in train.items()}, {key: x[-count:] for key, x in train.items()}


def mnist(folder: Path | None) -> tuple[Split, Split, Split]:
    """MNIST (LeCun, Cortes and Burges): 55,000 training, 5,000 validation and 10,000 test images, in [0, 1]."""

    def array(name: str, header: int) -> np.ndarray:
        return np.frombuffer(_load(folder, name, f"{MNIST_URL}{name}.gz"), np.uint8, offset=header)

    def split(prefix: str) -> Split:
        images = array(f"{prefix}-images-idx3-ubyte", 16).reshape(-1, 28, 28, 1) / np.float32(255)
        return {"image": images, "label": array(f"{prefix}-labels-idx1-ubyte", 8).astype(np.int32)}

    return *_hold_out(split("train"), 5000), split("t10k")


def cifar100(folder: Path | None, subset: bool = True) -> tuple[Split, Split, Split]:
    """CIFAR-100 (Krizhevsky, 2009), standardized, with a tenth of the training images held out for validation.

    The subset is every fifth class: 20 classes, with 10,000 training and 2,000 test images.
    """
    folder = folder or _download(CIFAR_URL)

    def split(name: str) -> Split:
        path, content = _read(folder, name)
        if len(content) % CIFAR_RECORD:
            raise DataError(f"{path} is damaged: it ends within a record. Delete it and fetch it again.")
        records = [content[start + 1 : start + CIFAR_RECORD] for start in range(0, len(content), CIFAR_RECORD)]
        fifth = sorted(record for record in records if record[0] % 5 == 0)
        _check(path, b"".join(fifth), name)
        rows = np.frombuffer(b"".join(fifth if subset else records), np.uint8).reshape(-1, CIFAR_RECORD - 1)
        rows = np.random.default_rng(0).permutation(rows)
        images = rows[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        labels = np.unique(rows[:, 0], return_inverse=True)[1].astype(np.int32)
        return {"image": (images - np.float32(122)) / np.float32(68), "label": labels}

    train = split("train.bin")
    return *_hold_out(train, len(train["label"]) // 10), split("test.bin")


def multi30k(folder: Path | None, language: str) -> list[list[str]]:
    """Multi30k (Elliott et al., 2016), for non-commercial research: tokenized training, validation and test lines."""
    names = (f"{split}.lc.norm.tok.{language}" for split in ("train", "val", "test_2016_flickr"))
    return [_load(folder, name, MULTI30K_URL + name).decode().splitlines() for name in names]


def python_source(packages: Sequence[ModuleType] = ()) -> np.ndarray:
    """The top-level modules of this Python's standard library, about 4.5 MB, and then whole packages, in ASCII."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    modules += [path for package in packages for path in sorted(Path(package.__path__[0]).rglob("*.py"))]
    return np.frombuffer("".join(path.read_text("utf-8") for path in modules).encode("ascii", "replace"), np.uint8)


def windows(tokens: np.ndarray, context: int) -> np.ndarray:
    """The text in rows of `context` tokens, each followed by the token that comes next."""
    return np.lib.stride_tricks.sliding_window_view(tokens, context + 1)[::context]
