import pytest

from dermray.images.sources import inner_table, open_sources
from tests.images.test_sources import fill, read_all, tarred


def cells(source):
    with open_sources([source]) as listing:
        return [row.dropna().to_dict() for _, row in inner_table(listing).iterrows()]


@pytest.mark.parametrize("compression", ["", "gz"])
def test_sidecars_describe_their_image_and_are_no_images(place, capsys, compression):
    shard = {
        "1.cls": b"3\n",
        "1.jpg": b"one",
        "1.json": b'{"age": 50, "meta": {"clinical": {"sex": "male"}}, "site": null}',
        "2.left.jpg": b"two",
        "2.json": b'{"label": "mel", "tags": ["red"]}',
        "2.cls": b"0",
        "3.jpg": b"three",
        "3.json": b"{cut",
    }
    fill(place, {"s.tar": tarred(shard, compression)})
    assert list(read_all(place).values()) == [b"one", b"two", b"three"]
    assert cells(place) == [
        {"label": "3", "age": "50", "sex": "male"},
        {"label": "mel", "tags": '["red"]'},
        {},
    ]
    assert "cannot read 1 sidecar, such as 3.json" in capsys.readouterr().err
