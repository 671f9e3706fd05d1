"""The S3 requests behind `Location`. boto3 is slow to import, so that waits for the first one."""

import errno
import io
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from dermray.errors import OutageError, StorageError

if TYPE_CHECKING:
    import pyarrow.fs

_CONNECTIONS = 128
_ATTEMPTS = 6  # with botocore's backoff, about 15 s in all. AWS_MAX_ATTEMPTS overrides it.
_BODY_ATTEMPTS = 4
_READ_AHEAD = (2**16, 2**23)  # bytes: at first, and after a long run of reads in order

_CHECK_KEYS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
_CAUSES = {
    "NoSuchBucket": "there is no such bucket. Check its name, and AWS_ENDPOINT_URL",
    "AccessDenied": f"access is denied. {_CHECK_KEYS}, and the bucket's policy",
    "InvalidAccessKeyId": f"the access key is not known. {_CHECK_KEYS}",
    "SignatureDoesNotMatch": f"the secret key is wrong. {_CHECK_KEYS}",
    "ExpiredToken": "the credentials have expired. Sign in again",
}
_ABOUT_THE_STORE = _CAUSES.keys() - {"AccessDenied"}
_UNAVAILABLE = (502, 503, 504)
_client_lock = threading.Lock()


class ChangedError(StorageError):
    """The object is not the version that the request was made for."""


class DeniedError(StorageError):
    """These credentials may not do that."""


class Snapshot(NamedTuple):
    """A small object, with all that a conditional write over it needs."""

    data: bytes
    version: str
    age: float  # seconds since it was written, by the server's clock alone


def size_and_version(url: str) -> tuple[int, str]:
    try:
        if _address(url)["Key"]:
            with _faults("read", url):
                reply = client().head_object(**_address(url))
            return reply["ContentLength"], _version(reply)
    except DeniedError:
        # A policy that allows "photos/*" denies "photos". Listing also names wrong keys better.
        if not is_folder(url):
            raise
    raise FileNotFoundError(errno.ENOENT, "Not a file", url)


def is_folder(url: str) -> bool:
    bucket, prefix = _folder(url)
    with _faults("list", url):
        reply = client().list_objects_v2(Bucket=bucket, Prefix=prefix, MaxKeys=1)
    return bool(reply.get("Contents")) or not prefix


def walk(url: str) -> Iterator[tuple[str, int, str]]:
    bucket, prefix = _folder(url)
    with _faults("list", url):
        pages = client().get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        for page in pages:
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):  # consoles mark a folder with an empty object
                    yield item["Key"][len(prefix) :], item["Size"], _version(item)


def read(url: str) -> bytes:
    return _get(url)[0]


def read_range(url: str, start: int, length: int, version: str | None) -> bytes:
    if length <= 0:
        return b""
    condition = {"IfMatch": f'"{version}"'} if version else {}
    try:
        return _get(url, Range=f"bytes={start}-{start + length - 1}", **condition)[0]
    except EOFError:
        return b""


def snapshot(url: str) -> Snapshot | None:
    from email.utils import parsedate_to_datetime

    try:
        data, reply = _get(url)
    except FileNotFoundError:
        return None
    headers = reply["ResponseMetadata"]["HTTPHeaders"]
    age = parsedate_to_datetime(headers["date"]) - parsedate_to_datetime(headers["last-modified"])
    return Snapshot(data, _version(reply), age.total_seconds())


def metadata(url: str) -> dict[str, str]:
    with _faults("read", url):
        reply = client().head_object(**_address(url))
    return {name.lower(): value for name, value in reply["Metadata"].items()}


def open_object(url: str) -> BinaryIO:
    return _ObjectFile(url, *size_and_version(url))  # type: ignore[return-value]


def write(url: str, data: bytes, **options: Any) -> str:
    """Write an object, and return its version."""
    body = data if isinstance(data, bytes) else bytes(data)
    with _faults("write", url):
        return _version(client().put_object(**_address(url), Body=body, **options))


def write_over(url: str, data: bytes, version: str | None) -> str:
    """Write only over this version, or with None only a new object. Else raise ChangedError."""
    condition = {"IfMatch": f'"{version}"'} if version else {"IfNoneMatch": "*"}
    try:
        return write(url, data, **condition)
    except (ChangedError, FileNotFoundError):
        # If the first reply was lost, it is our own write that the retry ran into.
        if (found := snapshot(url)) and found.data == data:
            return found.version
        raise ChangedError(f"{url} was changed by another writer.") from None


def upload(filename: str, url: str) -> None:
    with _faults("write", url):
        client().upload_file(filename, **_address(url))


def download(url: str, filename: str) -> None:
    with _faults("read", url):
        client().download_file(**_address(url), Filename=filename)


def delete(url: str) -> None:
    with _faults("delete", url):
        client().delete_object(**_address(url))


def arrow_filesystem(url: str) -> "pyarrow.fs.FileSystem":
    """pyarrow finds credentials by itself. The endpoint and region are made to match boto3's."""
    from pyarrow.fs import AwsStandardS3RetryStrategy, S3FileSystem

    with _faults("reach", url):
        s3 = client()
        reply = s3.head_bucket(Bucket=_address(url)["Bucket"])
    is_aws = s3.meta.endpoint_url.endswith(".amazonaws.com")
    return S3FileSystem(
        endpoint_override=None if is_aws else s3.meta.endpoint_url,
        region=reply.get("BucketRegion") or s3.meta.region_name,
        retry_strategy=AwsStandardS3RetryStrategy(_ATTEMPTS),
    )


def client() -> Any:
    """One client for all threads. A fork, or other AWS settings, get a new one."""
    settings = tuple((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))
    with _client_lock:
        try:
            return _client(os.getpid(), settings)
        except ValueError as error:  # such as an endpoint without its http://
            raise OutageError(f"Cannot use the AWS settings: {error}.") from None


@cache
def _client(process: int, settings: tuple[tuple[str, str], ...]) -> Any:
    import boto3
    import botocore.session
    from botocore.config import Config

    session = botocore.session.get_session()
    # Parsing each key's date, which nothing here uses, is most of the cost of a listing.
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
    config = Config(
        max_pool_connections=_CONNECTIONS,
        connect_timeout=10,
        read_timeout=30,
        retries={
            # "standard" spends its tries within a second, and shares a few dozen among all threads.
            "mode": "legacy",
            "total_max_attempts": session.get_config_variable("max_attempts") or _ATTEMPTS,
        },
    )
    return boto3.Session(botocore_session=session).client("s3", config=config)


def _get(url: str, **options: str) -> tuple[bytes, dict[str, Any]]:
    from botocore.exceptions import BotoCoreError

    attempt = 1
    with _faults("read", url):
        while True:
            reply = client().get_object(**_address(url), **options)
            try:
                return reply["Body"].read(), reply
            except BotoCoreError:  # botocore retries a request, but not a body that breaks off
                if attempt == _BODY_ATTEMPTS:
                    raise
                time.sleep(0.1 * 2**attempt)
                attempt += 1


@contextmanager
def _faults(action: str, url: str) -> Iterator[None]:
    from boto3.exceptions import Boto3Error
    from botocore import exceptions

    try:
        yield
    except exceptions.ClientError as error:
        reply = error.response.get("Error", {})
        code = reply.get("Code", "")
        if code in ("NoSuchKey", "404") and action != "reach":
            raise FileNotFoundError(errno.ENOENT, "No such file", url) from None
        if code == "InvalidRange":
            raise EOFError(url) from None
        if code in ("PreconditionFailed", "ConditionalRequestConflict"):
            raise ChangedError(f"{url} changed while it was being read. Run again.") from None
        # The reply to a HEAD request has a status and no code.
        code = {"403": "AccessDenied", "404": "NoSuchBucket"}.get(code, code)
        cause = _CAUSES.get(code) or f"S3 answered {code} ({reply.get('Message')})"
        kind: type[StorageError] = DeniedError if code == "AccessDenied" else StorageError
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if code in _ABOUT_THE_STORE or status in _UNAVAILABLE:
            kind = OutageError
        raise kind(f"Cannot {action} {url}: {cause}.") from error
    except exceptions.NoCredentialsError as error:
        raise OutageError(f"Cannot {action} {url}: no credentials. {_CHECK_KEYS}.") from error
    except (exceptions.BotoCoreError, Boto3Error) as error:
        silent = exceptions.ReadTimeoutError, exceptions.ConnectionClosedError
        signed_out = (
            exceptions.CredentialRetrievalError,
            exceptions.PartialCredentialsError,
            exceptions.ProfileNotFound,
            exceptions.SSOError,
            exceptions.TokenRetrievalError,
        )
        is_outage = isinstance(error, (exceptions.ConnectionError, *silent, *signed_out))
        kind = OutageError if is_outage else StorageError
        raise kind(f"Cannot {action} {url}: {' '.join(str(error).split())}") from error


def _address(url: str) -> dict[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


def _folder(url: str) -> tuple[str, str]:
    bucket, key = _address(url).values()
    return bucket, key and f"{key}/"


def _version(reply: dict[str, Any]) -> str:
    return reply["ETag"].strip('"')


class _ObjectFile(io.BufferedIOBase):
    """Reads one version of an object, fetching further ahead while the reads move forward."""

    def __init__(self, url: str, size: int, version: str) -> None:
        self._url, self._size, self._version = url, size, version
        self._position = self._buffer_start = 0
        self._buffer = b""
        self._ahead = _READ_AHEAD[0]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "Cannot seek to before the start")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = max(self._size - self._position, 0)
        size = left if size is None or size < 0 else min(size, left)
        start = self._position - self._buffer_start
        if size and not 0 <= start <= len(self._buffer) - size:
            least, most = _READ_AHEAD
            is_onward = self._buffer and 0 <= start <= len(self._buffer) + most // 8
            self._ahead = min(self._ahead * 4, most) if is_onward else least
            length = max(size, self._ahead)
            self._buffer = read_range(self._url, self._position, length, self._version)
            self._buffer_start, start = self._position, 0
        self._position += size
        return self._buffer[start : start + size]

    read1 = read
