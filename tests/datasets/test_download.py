import random
import shlex
import threading
import zlib
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import typer
from typer.testing import CliRunner

import dermray
from dermray.cli import download as cli
from dermray.datasets import download as downloading
from dermray.errors import StorageError, UserError
from tests.images.test_sources import read_all, zipped

IMAGES = "ISIC2018_Task3_Training_Input.zip"
PHOTO = random.Random(0).randbytes(600_000)
TRUTH = b"image,MEL,NV\nISIC_1,1.0,0.0\n"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path.lstrip("/")
        if name not in server.files:
            return self.send_error(404)
        data = server.files[name]
        version = f'"{zlib.crc32(data)}"'
        is_resumed = server.allows_ranges and self.headers["If-Range"] == version
        start = int(self.headers["Range"].strip("bytes=-")) if is_resumed else 0
        server.requests.append((name, start))
        self.send_response(206 if is_resumed else 200)
        self.send_header("ETag", version)
        self.send_header("Content-Length", len(data) - start)
        self.end_headers()
        return self.wfile.write(data[start : server.breaks_at])

    def log_message(self, *_):
        pass


@pytest.fixture
def isic(monkeypatch, tmp_path):
    """Stands in for ISIC's server. Nothing can reach the real one."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {"ISIC2018_Task3_Training_LesionGroupings.csv": b"image,lesion_id\n"}
        for part in ("Training", "Validation"):
            images = {"in/ISIC_1.jpg": PHOTO, "in/LICENSE.txt": b""}
            truth = {"truth/t.csv": TRUTH, "truth/LICENSE.txt": b""}
            server.files[f"ISIC2018_Task3_{part}_Input.zip"] = zipped(images)
            server.files[f"ISIC2018_Task3_{part}_GroundTruth.zip"] = zipped(truth)
        server.requests, server.breaks_at, server.allows_ranges = [], None, True
        monkeypatch.setattr(downloading, "ISIC_2018", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(downloading, "_PAUSES", (0,))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_it_leaves_files_that_dermray_reads_and_fetches_them_once(isic, place):
    files = dermray.download("isic2018", place)
    assert read_all(files.images) == {"in/ISIC_1.jpg": PHOTO}
    assert files.labels.read_bytes() == TRUTH
    assert len(list(place.walk())) == len(isic.requests) == 3
    assert dermray.download("isic2018", place) == files
    assert len(isic.requests) == 3


@pytest.mark.parametrize(("part", "verb"), [("train", "train"), ("val", "score")])
def test_the_command_prints_the_licence_and_what_to_run_next(isic, tmp_path, part, verb):
    app = typer.Typer()
    app.command()(cli.download)
    result = CliRunner().invoke(app, ["isic2018", "--part", part, "--out", f"{tmp_path}/my data"])
    assert "CC BY-NC 4.0" in result.stderr
    words = shlex.split(result.stderr.partition("Next:")[2])
    assert words[:2] == ["dermray", verb]
    assert read_all(words[2]) == {"in/ISIC_1.jpg": PHOTO}


@pytest.mark.parametrize(
    ("change", "start"), [(None, 399_999), ("no ranges", 0), ("new file", 0)], ids=str
)
def test_a_broken_download_resumes_if_it_safely_can(isic, tmp_path, change, start):
    isic.breaks_at = 400_000
    with pytest.raises(StorageError, match="again to resume"):
        dermray.download("isic2018", tmp_path)
    assert not (tmp_path / IMAGES).exists()
    isic.breaks_at, isic.allows_ranges = None, change != "no ranges"
    if change == "new file":
        isic.files[IMAGES] = zipped({"b.jpg": PHOTO[::-1]})
    dermray.download("isic2018", tmp_path)
    assert isic.requests[-1] == (IMAGES, start)
    assert (tmp_path / IMAGES).read_bytes() == isic.files[IMAGES]


@pytest.mark.parametrize("fault", ["web page", "flipped bytes"])
def test_what_is_not_the_file_is_not_kept(isic, tmp_path, fault):
    damaged = isic.files[IMAGES].replace(PHOTO[1000:1008], bytes(8))
    isic.files[IMAGES] = b"<html>Moved</html>" if fault == "web page" else damaged
    with pytest.raises(UserError, match=f"sent is not {IMAGES}"):
        dermray.download("isic2018", tmp_path)
    assert not list(tmp_path.glob("*Input*"))


def test_a_file_of_the_users_is_not_replaced(isic, tmp_path):
    (tmp_path / IMAGES).write_bytes(b"mine")
    with pytest.raises(UserError, match="Move it away"):
        dermray.download("isic2018", tmp_path)
    assert (tmp_path / IMAGES).read_bytes() == b"mine"


@pytest.mark.parametrize(
    ("dataset", "part", "message"),
    [("isic18", "val", "'isic2018'"), ("isic2018", "valid", "'val'"), ("isic2018", "test", "404")],
)
def test_a_wrong_name_or_a_missing_file_is_explained(isic, tmp_path, dataset, part, message):
    with pytest.raises(UserError, match=message):
        dermray.download(dataset, tmp_path, part)
