"""The loaders of data and online learning."""

import bz2
import functools
import gzip
import hashlib
import http.server
import threading

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file

from benchmarks import online
from benchmarks.harness import data
from tests.helpers import normal


def test_loaders_check_their_files(tmp_path, monkeypatch):
    with pytest.raises(data.DataError, match=r"Neither train\.lc\.norm\.tok\.en nor"):
        data.multi30k(tmp_path, "en")
    for split in ("train", "val", "test_2016_flickr"):
        (tmp_path / f"{split}.lc.norm.tok.en.gz").write_bytes(gzip.compress(b"a dog .\n"))
    with pytest.raises(data.DataError, match=r"train\.lc.*SHA-256"):
        data.multi30k(tmp_path, "en")
    monkeypatch.setattr(data, "SHA256", dict.fromkeys(data.SHA256, hashlib.sha256(b"a dog .\n").hexdigest()))
    assert data.multi30k(tmp_path, "en") == [["a dog ."]] * 3
    (tmp_path / "val.lc.norm.tok.en.gz").write_bytes(gzip.compress(b"a dog .\n")[:-6])
    with pytest.raises(data.DataError, match=r"val\.lc.*damaged"):
        data.multi30k(tmp_path, "en")
    (tmp_path / "train.bin").write_bytes(bytes(data.CIFAR_RECORD + 1))
    with pytest.raises(data.DataError, match="within a record"):
        data.cifar100(tmp_path)


def test_a_download_is_fetched_once_and_checked(tmp_path, monkeypatch):
    for split in ("train", "val", "test_2016_flickr"):
        (tmp_path / f"{split}.lc.norm.tok.en").write_bytes(b"a dog .\n")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(data, "SHA256", dict.fromkeys(data.SHA256, hashlib.sha256(b"a dog .\n").hexdigest()))
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(data, "MULTI30K_URL", f"http://127.0.0.1:{server.server_port}/")
        assert data.multi30k(None, "en") == [["a dog ."]] * 3
        with pytest.raises(data.DataError, match=r"Could not download.*--data"):
            data.multi30k(None, "de")
        server.shutdown()
    assert data.multi30k(None, "en") == [["a dog ."]] * 3


def test_online_learning_reads_libsvm_files(tmp_path):
    features = normal(300, 6)
    dump_svmlight_file(features, features[:, 0] > 0, str(tmp_path / "toy"))
    stream = online.libsvm(tmp_path / "toy", tmp_path / "toy")
    method = online.methods("dual averaging", 6)["ADA-FD"]
    weights, mistakes = online.play(method, True, 1.0, 0.1, stream.features, stream.labels)
    assert mistakes.sum() < 40
    assert np.mean(features @ weights * stream.labels > 0) > 0.95
    with pytest.raises(data.DataError, match="absent"):
        online.libsvm(tmp_path / "absent", tmp_path / "toy")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty", b"", "empty has no examples"),
        ("recoded", b"1 1:1\n2 1:2\n", r"recoded has the labels \[2.0\]"),
        ("cut.gz", gzip.compress(b"1 1:1\n" * 99)[:-9], "Could not read.*cut.gz"),
        ("cut.bz2", bz2.compress(b"1 1:1\n" * 99)[:-9], "Could not read.*cut.bz2"),
    ],
    ids=["empty", "recoded", "gzip", "bzip2"],
)
def test_a_bad_libsvm_test_file_is_named(tmp_path, name, content, message):
    (tmp_path / "train").write_text("-1 1:1\n1 1:2\n")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(data.DataError, match=message):
        online.libsvm(tmp_path / "train", tmp_path / name)
