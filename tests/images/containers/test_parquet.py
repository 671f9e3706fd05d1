import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dermray.errors import StorageError
from dermray.images.sources import image_files, mask_files, open_sources
from tests.images.containers.test_sidecars import cells
from tests.images.test_sources import fill, read_all


def parquet(columns, metadata=None, **options):
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns, metadata=metadata), buffer, **options)
    return buffer.getvalue()


def test_a_hugging_face_table_gives_its_images_and_its_class_names(place):
    images = [(b"a", "/home/x/a.jpg"), (b"b", None), (None, "c.jpg"), (b"d", "a.jpg")]
    features = {"label": {"names": ["mel", "nv"], "_type": "ClassLabel"}}
    data = parquet(
        {"image": [{"bytes": b, "path": path} for b, path in images], "label": [1, 0, -1, 0]},
        {"huggingface": json.dumps({"info": {"features": features}})},
    )
    fill(place, {"t.parquet": data, "truth.parquet": parquet({"id": ["a"], "image_md5": [b"1"]})})
    assert read_all(place) == {
        "t.parquet/a.jpg#1": b"a",
        "t.parquet/t-1": b"b",
        "t.parquet/c.jpg": "the table's cell holds no image",
        "t.parquet/a.jpg#2": b"d",
    }
    assert cells(place / "t.parquet") == [{"label": "nv"}, {"label": "mel"}, {}, {"label": "mel"}]


def test_further_columns_are_photos_or_masks_of_the_row(tmp_path):
    columns = {"isic_id": ["I1"], "image": [b"a"], "close_image": [b"b"], "mask": [b"m"]}
    source = fill(tmp_path, {"t.parquet": parquet(columns)}) / "t.parquet"
    assert read_all(source) == {"I1": b"a", "I1_close_image": b"b"}
    with open_sources([source]) as listing:
        assert [mask and mask.read() for mask in mask_files(listing)] == [b"m", None]


@pytest.mark.parametrize("row_group_size", [7, 2000])
def test_rows_can_be_read_in_any_order(tmp_path, row_group_size):
    images = [str(number).encode() for number in range(1200)]
    fill(tmp_path, {"t.parquet": parquet({"jpg": images}, row_group_size=row_group_size)})
    with open_sources([tmp_path]) as listing:
        files = image_files(listing)
    rows = [1199, 0, *random.Random(0).sample(range(1200), 50)]
    assert [files[row].read() for row in rows] == [images[row] for row in rows]


def test_a_damaged_or_replaced_table_is_noticed(place):
    data = parquet({"image": [b"a"]})
    fill(place, {"cut.parquet": data[:-9], "t.parquet": data})
    with open_sources([place]) as listing:
        cut, replaced = image_files(listing)
    assert "damaged" in cut.fault
    fill(place, {"t.parquet": parquet({"image": [b"other"]})})
    with pytest.raises(StorageError, match="changed"):
        replaced.read()


def test_a_table_of_paths_is_still_one(tmp_path):
    fill(tmp_path, {"a.jpg": b"a", "t.parquet": parquet({"image": ["a.jpg"]})})
    assert read_all(tmp_path / "t.parquet") == {"a.jpg": b"a"}
