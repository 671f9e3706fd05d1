"""A folder of small photos with its RESULTS and INDEX, used as a clinic would use them."""

import io
from hashlib import sha256
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import dermray

MODEL = Path(__file__).with_name("formats") / "version_1" / "model"  # tiny, and needs no training


def photo(number, side=24):
    """Bitmaps, so that different photos have one size."""
    pixels = np.random.default_rng(number).integers(256, size=(side, side, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "BMP")
    return buffer.getvalue()


def hash_of(data):
    return sha256(data).hexdigest()


def flip_a_bit(file, share=0.5):
    data = bytearray(file.read_bytes())
    data[int(share * len(data))] ^= 4
    file.write_bytes(data)


def stored_bytes(folder):
    """Every file's name and bytes, with Parquet uncompressed."""
    pieces = []
    for file in (file for file in folder.rglob("*") if file.is_file()):
        if "_model-" not in str(file):
            pieces += [file.name.encode(), data := file.read_bytes()]
            if data.startswith(b"PAR1"):
                columns = pq.ParquetFile(pa.BufferReader(data)).read().columns
                buffers = (b for column in columns for c in column.chunks for b in c.buffers())
                pieces += [buffer.to_pybytes() for buffer in buffers if buffer]
    return b"\n".join(pieces)


class Clinic:
    def __init__(self, folder):
        self.folder = folder
        self.photos, self.results, self.index = (folder / n for n in ("photos", "results", "index"))

    def put(self, path, data):
        """`data` is bytes, or the number of a photo."""
        (file := self.photos / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(photo(data) if isinstance(data, int) else data)
        return file

    def table(self, text):
        (file := self.folder / "table.csv").write_text(text)
        return file

    def score(self, table=None, source=None, **options):
        options = {"views": 1, "runtime": "torch", "precision": "fp32"} | options
        metadata = self.table(table) if table else ()
        return dermray.score(
            source or self.photos, MODEL, self.results, metadata=metadata, **options
        )

    def build(self, table=None, **options):
        return dermray.build_index(self.results, self.index, self._labels(table), **options)

    def add(self, table=None):
        return dermray.add_to_index(self.index, self.results, self._labels(table))

    def rows(self, column):
        """By path, as pandas reads them."""
        cells = pd.read_parquet(self.results).set_index("path", drop=False)[column]
        assert cells.index.is_unique
        return cells.astype(object).where(cells.notna(), None).to_dict()

    def cases(self, column):
        records = dermray.open_index(self.index).records
        return dict(zip(records["path"].to_pylist(), records[column].to_pylist(), strict=True))

    def _labels(self, table):
        return dermray.Tables(labels=self.table(table)) if table else None
