"""Downloads of files and of hub models, from a loopback server that fails in scripted ways."""

import errno
import hashlib
import os
import random
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import timm
from safetensors.torch import save

import gdalab
from gdalab.utils.download import RemoteFile, download_file
from gdalab.utils.errors import DownloadError

BODY = random.Random(0).randbytes(2**20)
CUT_BYTES = 2**17
TINY_MODEL = "test_resnet.r160_in1k"


class ScriptedHandler(BaseHTTPRequestHandler):
    """Each request takes the next of `server.script`: a status, "cut" or "ok". The last repeats."""

    def do_GET(self):
        server = self.server
        server.requests.append(self.headers)
        action = server.script.pop(0) if len(server.script) > 1 else server.script[0]
        offset = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.accepts_range else 0
        if isinstance(action, int) or offset >= len(server.body):
            self.send_response(action if isinstance(action, int) else 416)
            for name, value in server.error_headers.items():
                self.send_header(name, value)
            self.end_headers()
            return
        self.send_response(206 if offset else 200)
        self.send_header("Content-Length", str(len(server.body) - offset))
        self.send_header("ETag", hashlib.sha256(server.body).hexdigest())
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(server.body[offset:][: CUT_BYTES if action == "cut" else None])

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def sleep_seconds(monkeypatch):
    durations = []
    monkeypatch.setattr("time.sleep", durations.append)
    return durations


@pytest.fixture
def server(monkeypatch, sleep_seconds):
    monkeypatch.delenv("GDALAB_OFFLINE")
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler) as server:
        server.body, server.script, server.requests = BODY, ["ok"], []
        server.accepts_range, server.error_headers = True, {}
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.remote = RemoteFile(f"{server.url}/set.tar", f"md5:{hashlib.md5(BODY).hexdigest()}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_cut_download_resumes_for_as_long_as_it_progresses(server, tmp_path):
    server.script = [503, "cut", 429, "cut"]
    path = download_file(server.remote, tmp_path)
    assert path.read_bytes() == BODY
    ranges = {headers["Range"] for headers in server.requests}
    assert ranges == {None, *(f"bytes={CUT_BYTES * index}-" for index in range(1, 8))}
    assert {headers["User-Agent"] for headers in server.requests} == {
        f"gdalab/{gdalab.__version__}"
    }
    (tmp_path / "ordinary").touch()
    assert path.stat().st_mode == (tmp_path / "ordinary").stat().st_mode


def test_next_call_resumes_a_failed_download(server, tmp_path):
    server.script = ["cut", 502]
    with pytest.raises(DownloadError, match="HTTP 502"):
        download_file(server.remote, tmp_path)
    assert not (tmp_path / "set.tar").exists()
    server.script = ["ok"]
    assert download_file(server.remote, tmp_path).read_bytes() == BODY
    assert server.requests[-1]["Range"] == f"bytes={CUT_BYTES}-"


def test_complete_temporary_file_is_accepted(server, tmp_path):
    (tmp_path / "set.tar.incomplete").write_bytes(BODY)
    assert download_file(server.remote, tmp_path).read_bytes() == BODY


def test_server_without_range_support_restarts_the_download(server, tmp_path):
    server.accepts_range, server.script = False, ["cut"]
    with pytest.raises(DownloadError, match=r"Can't download set\.tar"):
        download_file(server.remote, tmp_path)
    server.script = ["ok"]
    assert download_file(server.remote, tmp_path).read_bytes() == BODY


@pytest.mark.parametrize("status", [403, 404])
def test_permanent_error_shows_its_status_without_a_retry(server, tmp_path, status):
    server.script = [status]
    with pytest.raises(DownloadError, match=f"HTTP {status}"):
        download_file(server.remote, tmp_path)
    assert len(server.requests) == 1


def test_corrupt_download_is_discarded(server, tmp_path):
    server.body = BODY[::-1]
    with pytest.raises(DownloadError, match="checksum"):
        download_file(server.remote, tmp_path)
    assert not list(tmp_path.glob("set.tar*"))


def test_existing_file_is_checksummed_and_never_deleted(server, tmp_path):
    path = tmp_path / "set.tar"
    path.write_bytes(BODY[:-1])
    with pytest.raises(DownloadError, match="checksum"):
        download_file(server.remote, tmp_path)
    assert path.read_bytes() == BODY[:-1]
    path.write_bytes(BODY)
    assert download_file(server.remote, tmp_path) == path and not server.requests


def test_concurrent_calls_download_once(server, tmp_path):
    with ThreadPoolExecutor() as pool:
        paths = list(pool.map(download_file, [server.remote] * 3, [tmp_path] * 3))
    assert paths[0].read_bytes() == BODY and len(server.requests) == 1


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    """Point huggingface_hub at the loopback server, which serves a tiny timm model."""
    server.body = save(timm.create_model(TINY_MODEL).state_dict())
    set_hub_url(monkeypatch, server.url)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 10)
    huggingface_hub.close_session()  # the client reads the proxy variables when it is created
    yield server
    huggingface_hub.close_session()


def set_hub_url(monkeypatch, url):
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)


def assert_load_fails(pattern, name=TINY_MODEL):
    load = gdalab.load_prior if name == "small" else gdalab.load_classifier
    with pytest.raises(DownloadError, match=pattern) as caught:
        load(name)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("name", [TINY_MODEL, "clip-b32", "hf:owner/model", "small"])
@pytest.mark.parametrize(
    ("status", "headers"), [(429, {"Retry-After": "300"}), (429, {}), (503, {})]
)
def test_hub_error_status_is_reported_promptly(hub, sleep_seconds, name, status, headers):
    hub.script, hub.error_headers = [status], headers
    assert_load_fails(f"HTTP.* {status}", name)
    assert sum(sleep_seconds) <= 5


def test_hub_outage_is_harmless_if_it_is_brief_or_the_model_is_cached(hub):
    hub.script = [503, 503, "ok"]
    fingerprint = gdalab.load_classifier(TINY_MODEL).compute_fingerprint()
    hub.script = [429]
    assert gdalab.load_classifier(TINY_MODEL).compute_fingerprint() == fingerprint


def test_unreachable_hub_is_reported_promptly(hub, sleep_seconds, monkeypatch):
    with socket.socket() as unconnected:  # bound but not listening, so it refuses connections
        unconnected.bind(("127.0.0.1", 0))
        set_hub_url(monkeypatch, f"http://127.0.0.1:{unconnected.getsockname()[1]}")
        assert_load_fails("refused.*HF_HOME")
    assert sum(sleep_seconds) <= 5


def test_cut_hub_download_is_reported(hub):
    hub.script = ["cut"]
    assert_load_fails("closed connection.*Retry later")


def test_corrupt_hub_file_names_the_cache(hub, tmp_path):
    hub.body = BODY
    assert_load_fails(f"corrupt.*delete.*{tmp_path.name}")


def test_unusable_socks_proxy_is_reported(hub, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", hub.url.replace("http", "socks"))
    assert_load_fails("proxy")


def test_missing_socks_package_is_reported(hub, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", hub.url.replace("http", "socks5"))
    monkeypatch.setitem(sys.modules, "socksio", None)
    assert_load_fails("SOCKS.*pip install")


def test_full_disk_is_not_reported_as_a_network_failure(hub, monkeypatch):
    def raise_disk_full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("huggingface_hub.file_download.http_get", raise_disk_full)
    assert_load_fails(r"No space left on device\). Free space")
