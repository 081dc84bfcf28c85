import hashlib
import io
import shutil
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

import convnetlab as cnl
from convnetlab.data.readers import downloads


@pytest.fixture
def server(monkeypatch, photos):
    """Serves the photos on loopback, in the place of CIFAR-10."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        tar.add(photos, "inside")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests += 1
            self.send_response(200)
            self.end_headers()
            self.wfile.write(server.content)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content, server.requests = archive.getvalue(), 0
        files = {"set.tar.gz": hashlib.md5(server.content).hexdigest()}
        download = downloads.Download(f"http://127.0.0.1:{server.server_port}/", files, "inside")
        monkeypatch.setitem(downloads.DOWNLOADS, "cifar10", download)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_data_set_is_downloaded_once(server):
    first, second = cnl.load_data("cifar10"), cnl.load_data("cifar10")
    assert first.classes == second.classes == ("across", "down", "plain")
    assert server.requests == 1


def test_a_wrong_checksum_leaves_nothing_behind(server, tmp_path):
    server.content = server.content[:-1]
    with pytest.raises(cnl.InputError, match="wrong checksum"):
        cnl.load_data("cifar10")
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_offline_it_says_which_files_to_put_where(server, tmp_path):
    server.shutdown()
    server.server_close()
    folder = tmp_path / "cache" / "datasets" / "cifar10"
    with pytest.raises(cnl.InputError, match=r"set\.tar\.gz") as refusal:
        cnl.load_data("cifar10")
    assert str(folder) in str(refusal.value)
    (folder / "set.tar.gz").write_bytes(server.content)
    assert sum(len(images) for _, images in cnl.load_data("cifar10").items()) == 90


def test_digits_need_no_download():
    data = cnl.load_data("digits")
    assert sum(len(images) for _, images in data.items()) == 1797
    assert (data.train.images.shape[1:], data.train.images.max()) == ((1, 8, 8), 255)


@pytest.mark.usefixtures("server")
@pytest.mark.filterwarnings("ignore:Python 3.14 will:DeprecationWarning")
def test_an_archive_is_unpacked_by_a_python_without_filters(monkeypatch):
    unpack = shutil.unpack_archive
    monkeypatch.setattr(shutil, "unpack_archive", lambda archive, folder: unpack(archive, folder))
    monkeypatch.setattr(downloads, "tarfile", SimpleNamespace(), raising=False)  # as in 3.11.2
    assert cnl.load_data("cifar10").classes == ("across", "down", "plain")
