"""The real app on a real socket, with the model in this process in place of Ray's replicas."""

import csv
import socket
import time
from contextlib import contextmanager

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

import dermray
from dermray.serving.answering import Answerer
from dermray.serving.server import answering_http
from dermray.serving.service import Service
from dermray.storage.locations import Location
from tests.spots import encoded, spot_model, spotted

MARKUP = '<img src=x onerror="window.injected=1">'
BLUE = encoded(spotted(blue=(0.4, 0.4)))
GREEN = encoded(spotted(green=(0.6, 0.6)))


class Client:
    def __init__(self, url, service=None):
        self.url, self.service = url, service
        self.session = requests.Session()
        self.session.trust_env = False  # no proxy

    def get(self, path, **headers):
        return self.session.get(self.url + path, headers=headers, timeout=90)

    def post(self, route, image=BLUE, headers=None, **fields):
        images = image if isinstance(image, list) else [image]
        files = [("image", ("photo.png", each)) for each in images]
        url = f"{self.url}/v1/{route}"
        return self.session.post(url, fields, files=files, headers=headers, timeout=120)

    def metric(self, name, headers=None, **labels):
        families = text_string_to_metric_families(self.get("/metrics", **headers or {}).text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"dermray_{name}" and labels.items() <= sample.labels.items()
        )


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


@contextmanager
def serving(predictor, index=None, token=None, ready=True):
    service = Service(predictor.model, index, Answerer(predictor) if ready else None)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = Client(f"http://127.0.0.1:{listener.getsockname()[1]}", service)
        with answering_http(service, token, listener), client.session:
            wait_until(lambda: client.get("/readyz" if ready else "/healthz").ok)
            yield client


@pytest.fixture(scope="session")
def spots(tmp_path_factory):
    """A folder with `model`, `results` and `index`: four blue photos, then four green ones."""
    folder = tmp_path_factory.mktemp("spots")
    (folder / "photos").mkdir()
    rows = [["image", "diagnosis", "lesion_id", "patient_id", "sex"]]
    for number in range(8):
        color, label = ("blue", "mel") if number < 4 else ("green", MARKUP)
        name = f"<i>{color}{number}"
        spotted(**{color: (0.35 + 0.04 * number, 0.5)}).save(folder / "photos" / f"{name}.png")
        rows.append([name, label, f"L{number}", f"P{number // 2}", "mf"[number % 2]])
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    spot_model(classes=("mel", MARKUP), tags=("<b>veil</b>",)).save(Location.of(folder / "model"))
    card = f"# Title\n\nIt saw **only spots**.\n\n|  | test |\n| --- | --- |\n| {MARKUP} | 4 |\n"
    (folder / "model" / "README.md").write_text(card)
    options = {"views": 1, "runtime": "torch", "precision": "fp32"}
    dermray.score(folder / "photos", folder / "model", folder / "results", **options)
    tables = dermray.Tables(labels=folder / "labels.csv")
    dermray.build_index(folder / "results", folder / "index", tables)
    return folder


@pytest.fixture(scope="session")
def predictor(spots):
    return dermray.load(spots / "model", runtime="torch", precision="fp32")


@pytest.fixture(scope="module")
def client(predictor, spots):
    with serving(predictor, spots / "index") as client:
        yield client
