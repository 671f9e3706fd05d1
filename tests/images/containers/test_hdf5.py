import io

import h5py
import numpy as np

from dermray.images.decoding import decode
from tests.images.test_sources import fill, read_all

FILE = bytes(range(200)) + b"\0"


def test_every_way_of_storing_an_image_is_read_and_other_data_is_not(place):
    codes = np.frombuffer(FILE, np.uint8)
    pixels = np.random.default_rng(0).integers(0, 256, (2, 4, 5, 3), np.uint8)
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        file["ISIC_1"] = np.bytes_(FILE)  # as in ISIC 2024
        file["mel/opaque"], file["mel/codes"] = np.void(FILE), codes
        file.create_dataset("squeezed", data=codes, compression="gzip")
        file.create_dataset("ragged", (1,), h5py.vlen_dtype(np.uint8))[0] = codes
        file["x"], file["labels"], file["weights"], file["note"] = pixels, codes, np.ones(300), "a"
        file["elsewhere"] = h5py.ExternalLink("other.h5", "/")
    found = read_all(fill(place, {"a.hdf5": buffer.getvalue()}) / "a.hdf5")
    assert np.array_equal([decode(found.pop(f"x_{n}")).image for n in range(2)], pixels)
    names = ["ISIC_1", "mel/codes", "mel/opaque", "ragged_0", "squeezed"]
    assert found == dict.fromkeys(names, FILE)

    assert "damaged" in read_all(fill(place, {"cut.h5": buffer.getvalue()[:900]}))["cut.h5"]
