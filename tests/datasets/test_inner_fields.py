import io
import json
import tarfile

import pytest

from dermray.datasets.cases import Tables, read_cases
from dermray.images.sources import open_sources
from tests.joining import values


@pytest.fixture
def shards(tmp_path):
    (tmp_path / "shards").mkdir()
    for name, label, age in (("a", "mel", 40), ("b", "nv", 50)):
        fields = json.dumps({"age": age, "lesion_id": f"L{name}", "clinic": "north"})
        with tarfile.open(tmp_path / "shards" / f"{name}.tar", "w") as shard:
            for suffix, text in (("jpg", name), ("cls", label), ("json", fields)):
                member = tarfile.TarInfo(f"{name}.{suffix}")
                member.size = len(text)
                shard.addfile(member, io.BytesIO(text.encode()))
    with open_sources([tmp_path / "shards"]) as images:
        yield images


def test_sidecars_give_labels_and_fields(shards):
    cases = read_cases(shards, Tables(), folder_labels=True, extra=["clinic"])
    found = cases[["label", "malignant", "age", "lesion_id", "clinic"]].to_numpy().tolist()
    assert found == [["mel", True, 40, "La", "north"], ["nv", False, 50, "Lb", "north"]]
    assert values(read_cases(shards, Tables())["label"]) == [None, None]


def test_a_table_wins_over_a_sidecar(shards, tmp_path):
    (tmp_path / "t.csv").write_text("lesion_id,dx,age\nLa,bcc,70\n")
    cases = read_cases(shards, Tables(tmp_path / "t.csv"), folder_labels=True)
    assert (values(cases["label"]), values(cases["age"])) == (["bcc", None], [70, 50])


def test_shards_can_be_the_truth_for_their_own_results(shards, tmp_path):
    stored = shards.select(["path", "image_id"])
    assert values(read_cases(stored, Tables(tmp_path / "shards"))["label"]) == ["mel", "nv"]
