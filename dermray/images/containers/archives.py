"""Lists the members of a zip or tar once, so that each can then be read by its offset alone."""

import bz2
import errno
import gzip
import lzma
import os
import posixpath
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import IO, Any

from dermray.errors import ImageError
from dermray.images.containers import RAW, Member, sidecars
from dermray.images.containers.scratch import Scratch
from dermray.images.limits import MAX_BYTES, check_unpacked
from dermray.storage.locations import Location, disk_faults

_ZIP_HEADER = struct.Struct("<4s22xHH")  # signature, ..., length of the name, of the extra field
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"BZh": bz2, b"\xfd7zXZ": lzma}
_BYTES_A_HEADER = 4096  # what a member counts for beyond its content, as on a disk
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, OSError)


@dataclass(frozen=True)
class Archive:
    location: Location
    version: str
    wanted: Callable[[str], bool]
    sidecars: sidecars.Sidecars  # gets those of a tar

    def members(self, scratch: Scratch) -> Iterator[Member]:
        """The wanted members, in file order. At damage it raises ImageError, having yielded
        those before it. A compressed tar has no offsets, so it is unpacked into `scratch`."""
        with self.location.open() as file, disk_faults("read", self.location):
            start = file.read(6)
            file.seek(0)
            try:
                if codecs := [c for magic, c in _DECOMPRESSORS.items() if start.startswith(magic)]:
                    yield from self._unpack_tar(_Unpacking(file, codecs[0]), scratch)
                elif start.startswith(b"PK\x03\x04") or self.location.name.lower().endswith(".zip"):
                    yield from self._zip_members(file)
                else:
                    yield from self._tar_members(file)
            except (*_DAMAGE, ValueError, NotImplementedError) as error:
                if getattr(error, "errno", None) not in (None, errno.EINVAL):
                    raise  # the disk's fault, not the archive's
                raise ImageError(f"the archive is damaged or truncated ({error})") from error

    def _zip_members(self, file: IO[bytes]) -> Iterator[Member]:
        with zipfile.ZipFile(file) as archive:
            infos = sorted(archive.infolist(), key=lambda info: info.header_offset)
            starts = [*(info.header_offset for info in infos), archive.start_dir]
        for info, (start, end) in zip(infos, pairwise(starts), strict=True):
            name = _zip_name(info)
            if name.endswith("/") or not self.wanted(name := _tidy(name)):
                continue
            fault = None
            if info.flag_bits & _ENCRYPTED:
                fault = "the zip is protected by a password. Unpack it first"
            elif start < 0 or info.compress_size > 2 * info.file_size + 2**16:
                fault = "the zip's directory is damaged"
            # Up to the next member, as the length of the local header is not known from here.
            length = min(end - start, info.compress_size + 2**18)
            where = (self.location.url, self.version, start, length, info.compress_type)
            yield Member(name, info.file_size, f"{info.CRC:08x}", *where, fault)

    def _tar_members(self, file: IO[bytes]) -> Iterator[Member]:
        def in_place(name: str, info: tarfile.TarInfo) -> Member:
            # A tar has no checksums, and its dates may all be zero: only its own version tells.
            where = (self.location.url, self.version, info.offset_data, info.size, RAW)
            return Member(name, info.size, self.version, *where)

        with tarfile.open(fileobj=file, mode="r:") as archive:
            yield from self._tar_files(archive, in_place)

    def _unpack_tar(self, stream: "_Unpacking", scratch: Scratch) -> Iterator[Member]:
        def unpacked(name: str, info: tarfile.TarInfo) -> Member:
            # A sparse member's holes are not in the stream, but would be written out.
            stream.count(_BYTES_A_HEADER + info.size * info.issparse())
            data = _content(archive, info, MAX_BYTES)
            path, offset = scratch.append(data)
            version = f"{zlib.crc32(data):08x}"
            return Member(name, info.size, version, path, None, offset, len(data), RAW)

        with tarfile.open(fileobj=stream, mode="r:") as archive:  # type: ignore[call-overload]
            yield from self._tar_files(archive, unpacked)
            while stream.read(2**20):  # the checksum is tested only at the very end
                pass

    def _tar_files(
        self, archive: tarfile.TarFile, locate: Callable[[str, tarfile.TarInfo], Member]
    ) -> Iterator[Member]:
        found: dict[str, Member] = {}
        links: dict[str, str] = {}
        while info := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            if not self.wanted(name := _tidy(info.name)):
                if info.isfile() and sidecars.is_sidecar(name) and info.size <= sidecars.MAX_BYTES:
                    self.sidecars.add(name, _content(archive, info, sidecars.MAX_BYTES))
            elif info.islnk() or info.issym():  # a file's second name is a link to the first
                folder = posixpath.dirname(name) if info.issym() else ""
                links[name] = _tidy(posixpath.join(folder, info.linkname))
            elif info.isfile():
                found[name] = locate(name, info)
                yield found[name]
        for name, target in links.items():
            fault = f"it links to {target}, not in the tar"
            broken = Member(name, 0, "", "", None, 0, 0, RAW, fault)
            if name != target:  # tar writes such a link when it is given one file twice
                yield found.get(target, broken)._replace(name=name)
        # tarfile takes a cut or a garbled header for the end. A real end is a block of zeros.
        if archive.fileobj.tell() != archive.offset + tarfile.BLOCKSIZE or any(
            archive.fileobj.read(tarfile.BLOCKSIZE)
        ):
            raise tarfile.ReadError("it ends too early")


class _Unpacking:
    """A compressed file's content, which refuses to be read or skipped past the limit."""

    def __init__(self, file: IO[bytes], codec: Any) -> None:
        self._packed = file.seek(0, os.SEEK_END)
        file.seek(0)
        self._stream, self._extra = codec.open(file), 0
        self.tell = self._stream.tell

    def read(self, size: int) -> bytes:
        check_unpacked(self.tell() + size + self._extra, self._packed)
        return self._stream.read(size)

    def seek(self, position: int) -> int:
        check_unpacked(position + self._extra, self._packed)
        return self._stream.seek(position)

    def count(self, size: int) -> None:
        self._extra += size
        self.read(0)


def _content(archive: tarfile.TarFile, info: tarfile.TarInfo, most: int) -> bytes:
    content = archive.extractfile(info) if info.size <= most else None
    return content.read() if content else b""


def unzip(stored: bytes, method: int, size: int, crc: str) -> bytes:
    """A zip member's content, from its local header onward. It never grows past `size`."""
    try:
        signature, name_length, extra_length = _ZIP_HEADER.unpack_from(stored)
        packed = memoryview(stored)[_ZIP_HEADER.size + name_length + extra_length :]
        if method == zipfile.ZIP_STORED:
            data = bytes(packed[:size])
        elif method == zipfile.ZIP_DEFLATED:
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, size + 1)
        elif method == zipfile.ZIP_BZIP2:
            data = bz2.BZ2Decompressor().decompress(packed, size + 1)
        elif method == zipfile.ZIP_LZMA:
            # The same stream as in an .lzma file, whose header is the properties and a length.
            stream = b"".join([packed[4:9], b"\xff" * 8, packed[9:]])
            data = lzma.LZMADecompressor(lzma.FORMAT_ALONE, 2**30).decompress(stream, size)
        else:
            name = zipfile.compressor_names.get(method, method)  # type: ignore[attr-defined]
            raise ImageError(f"the zip's compression ({name}) is not supported. Unpack it first")
    except (*_DAMAGE, struct.error) as error:
        raise ImageError(f"the file is damaged inside its zip ({error})") from error
    if signature != b"PK\x03\x04" or len(data) != size or f"{zlib.crc32(data):08x}" != crc:
        raise ImageError("the file is damaged inside its zip (its checksum is wrong)")
    return data


def _zip_name(info: zipfile.ZipInfo) -> str:
    name = info.filename.replace("\\", "/")
    if info.flag_bits & _UTF8_NAME or name.isascii():
        return name
    try:  # macOS and Info-ZIP write UTF-8 without saying so
        return name.encode("cp437").decode()
    except UnicodeError:
        return name


def _tidy(name: str) -> str:
    return posixpath.normpath(name).lstrip("/")
