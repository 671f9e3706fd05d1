import base64
from html.parser import HTMLParser

import numpy as np
import pytest

import dermray
from dermray import Tables, UserError
from tests.pipelines.answers import write_answers, write_table


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_holds_the_surest_mistakes_one_for_each_lesion(tmp_path):
    melanoma = np.array([0.7, 0.9, 0.95, 0.99, 0.1])
    results = write_answers(
        tmp_path / "results",
        ("mel", "nv"),
        np.c_[melanoma, 1 - melanoma],
        thumbnail=[b"a", b"b", b"c", b"d", b"e"],
    )
    table = {"dx": ["nv", "nv", "nv", "mel", "nv"], "lesion_id": list("ABBCD")}
    truth = write_table(tmp_path / "truth.csv", **table)
    dermray.evaluate(results, Tables(labels=truth), report=tmp_path / "report.html")
    links = Page(tmp_path / "report.html").links
    pictures = [base64.b64decode(link.removeprefix("data:image/jpeg;base64,")) for link in links]
    assert pictures == [b"c", b"a"]


def test_users_text_stays_text(tmp_path):
    names = ['"><video>', "{{ 7 * 7 }} & é"]
    results = write_answers(
        tmp_path / "results",
        names,
        [[0.9, 0.1], [0.8, 0.2]],
        tag_scores={"<audio>": [0.9, 0.1]},
        path=["ISIC_0000000.jpg", "<canvas>/ISIC_0000001.jpg"],
    )
    truth = write_table(tmp_path / "truth.csv", dx=names, ward=["<form>"] * 2, tags=["<audio>"] * 2)
    tables = Tables(labels=truth, tags=truth)
    dermray.evaluate(results, tables, by=["ward"], report=tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert not page.tags & {"video", "audio", "canvas", "form", "script"}
    assert all(text in page.text for text in [*names, "<audio>", "<canvas>", "<form>"])


def test_a_users_file_is_not_overwritten(tmp_path):
    results = write_answers(tmp_path / "results", ("mel", "nv"), [[0.9, 0.1]])
    truth = write_table(tmp_path / "truth.csv", dx=["mel"])
    with pytest.raises(UserError, match="dermray did not write it"):
        dermray.evaluate(results, Tables(labels=truth), report=truth)
    assert truth.read_text().startswith("image,dx")
    with pytest.raises(UserError, match="Name a file outside"):
        dermray.evaluate(results, Tables(labels=truth), report=results / "report.html")
