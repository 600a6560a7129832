"""The download of the backbone's weights."""

import http.server
import io
import threading

import pytest
import torch

from mgdat_kit.modeling.pretrained_weights import download_weights
from mgdat_kit.utils.errors import InputError

WEIGHTS = {"conv1.weight": torch.arange(5000.0)}


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves WEIGHTS, with each of `server.faults` in turn, and counts the requests."""
    torch.save(WEIGHTS, file := io.BytesIO())
    content = file.getvalue()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.request_count += 1
            fault = server.faults.pop(0) if server.faults else None
            self.send_response(200)
            if fault == "truncated chunk":
                self.send_header("Transfer-Encoding", "chunked")
            elif fault != "truncated without length":
                self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if fault == "truncated chunk":
                self.wfile.write(b"%x\r\n" % len(content))
            self.wfile.write(content[:9000] if fault else content)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.faults, server.request_count = [], 0
        server.url = f"http://127.0.0.1:{server.server_port}/resnet.pth"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("fault", ["truncated", "truncated chunk", "truncated without length"])
def test_truncated_download_is_not_cached(server, tmp_path, fault):
    server.faults = [fault]
    with pytest.raises(InputError, match=r"could not download .*resnet\.pth"):
        download_weights([server.url])
    assert list(tmp_path.glob("hub/checkpoints/*")) == []
    torch.testing.assert_close(torch.load(download_weights([server.url])), WEIGHTS)


def test_falls_back_to_the_mirror_and_then_uses_the_cache(server):
    server.faults = ["truncated"]
    urls = [server.url, server.url + "?mirror"]
    assert download_weights(urls) == download_weights(urls) and server.request_count == 2


def test_truncated_cached_file_is_downloaded_again(server):
    path = download_weights([server.url])
    path.write_bytes(path.read_bytes()[:9000])
    torch.testing.assert_close(torch.load(download_weights([server.url])), WEIGHTS)
