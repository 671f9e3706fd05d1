"""Images in an HDF5 file: a dataset for each, as in ISIC 2024, or one array of them all."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import h5py
import numpy as np
from PIL import Image

from dermray.errors import ImageError, StorageError
from dermray.images.containers import HDF5, RAW, Member
from dermray.storage.locations import Location, disk_faults

_WHOLE = -1  # in place of an element's index
_LEAST_BYTES = 100  # a shorter string is a note or a name
_NOT_IMAGES = re.compile(r"(?i)(^|/)(y|(\w*_)?(labels?|targets?|class(es)?)(_\w*)?|y_\w+)$")
_OPEN_FILES = 4


def members(location: Location, version: str) -> Iterator[Member]:
    with _hdf5_faults(location), location.open() as opened, h5py.File(opened) as file:
        yield from _members_of(file, location.url, version)


def read(location: Location, version: str, key: str, index: int) -> bytes:
    with _hdf5_faults(location):
        value = _open(location, version)[key][() if index == _WHOLE else index]
    if np.ndim(value) < 3:
        return bytes(value)
    buffer = io.BytesIO()  # pixels become a file, as every image is known by its file's bytes
    Image.fromarray(value).save(buffer, "BMP")
    return buffer.getvalue()


def _members_of(file: h5py.File, url: str, version: str) -> Iterator[Member]:
    names: list[str] = []
    file.visit_links(names.append)  # unlike `visit`, it opens no object to do so
    for name in names:
        if _NOT_IMAGES.search(name) or not isinstance(file.get(name, getlink=True), h5py.HardLink):
            continue
        dataset = file[name]
        if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
            continue
        shape, kind = dataset.shape, dataset.dtype
        varying = h5py.check_vlen_dtype(kind)
        is_pixels = kind == np.uint8 and len(shape) in (3, 4) and shape[-1] == 3
        is_file = (kind == np.uint8 and len(shape) == 1) or (kind.kind in "SV" and not shape)
        is_file = is_file and not kind.names and dataset.nbytes >= _LEAST_BYTES
        if is_file and dataset.chunks is None and (offset := dataset.id.get_offset()) is not None:
            yield Member(name, dataset.nbytes, version, url, version, offset, dataset.nbytes, RAW)
            continue
        if is_file or (is_pixels and len(shape) == 3) or (varying == np.uint8 and not shape):
            places = {name: _WHOLE}
        elif is_pixels or (varying == np.uint8 and len(shape) == 1):
            places = {f"{name}_{index}": index for index in range(shape[0])}
        else:
            continue
        size = dataset.nbytes // max(len(places), 1)
        fault = "it is stored in another file" if dataset.external or dataset.is_virtual else None
        for own, index in places.items():
            yield Member(own, size, version, url, version, index, 0, HDF5, fault, name)


@lru_cache(_OPEN_FILES)
def _open(location: Location, version: str) -> h5py.File:
    if (entry := location.entry()) is None or entry.version != version:
        raise StorageError(f"{location} changed while it was being read. Run again.")
    return h5py.File(location.url if location.is_local else location.open(), locking=False)


@contextmanager
def _hdf5_faults(location: Location) -> Iterator[None]:
    with disk_faults("read", location):
        try:
            yield
        except (OSError, KeyError, RuntimeError, ValueError, OverflowError) as error:
            if getattr(error, "errno", None):
                raise  # the disk's fault, not the file's
            raise ImageError(f"the HDF5 file is damaged or truncated ({error})") from error
