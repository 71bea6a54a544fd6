"""Checkpoints in S3, or in any service with the same API."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from gangrun.model.errors import (
    FREE_SPACE,
    DeniedError,
    GangError,
    InvalidError,
    StorageError,
    UnreachableError,
    install_hint,
)
from gangrun.model.files import CheckpointId, FileEntry, Prune, StoreListing
from gangrun.storage.checkpoints import base
from gangrun.storage.manifests import split_path
from gangrun.util.atomic_files import disk_errors

_RANGE = 8 << 20
_RANGES_AT_ONCE = 3
_SETTINGS = {
    "AWS_PROFILE": "profile",
    "AWS_CONFIG_FILE": "config_file",
    "AWS_SHARED_CREDENTIALS_FILE": "credentials_file",
    "AWS_CA_BUNDLE": "ca_bundle",
}
_CHECKSUM_SETTINGS = ("request_checksum_calculation", "response_checksum_validation")


class S3Object(NamedTuple):
    """One object of a listing."""

    key: str
    size: int
    etag: str


class S3Store(base.CheckpointStore):
    """A checkpoint store in an S3 bucket."""

    def __init__(self, url: str, env: Mapping[str, str]) -> None:
        self._bucket = Bucket(url, env)

    def check(self) -> None:
        bucket = self._bucket
        probe = f"{bucket.prefix}.gangrun-check-{os.urandom(8).hex()}"
        with bucket.errors():
            bucket.s3.put_object(Bucket=bucket.name, Key=probe, Body=b"")
            bucket.s3.delete_object(Bucket=bucket.name, Key=probe)

    def put(self, key: str, source: Path, entry: FileEntry, progress: Callable[[], None]) -> None:
        bucket = self._bucket
        with disk_errors(f"read {source}"), bucket.errors():
            if source.stat().st_size != entry.size:
                raise base.changed(source)
            bucket.s3.upload_file(
                str(source),
                bucket.name,
                bucket.key(key),
                Callback=lambda _: progress(),
                Config=bucket.transfer,
            )
        progress()

    def copy(self, files: list[base.NewFile]) -> list[base.NewFile]:
        return [file for file in files if not self._copy(file)]

    def read(self, key: str, entry: FileEntry, offset: int = 0) -> Iterator[bytes]:
        if not offset and entry.size <= _RANGE:
            if (content := self._read(key)) is None:
                raise base.missing(key)
            yield content
            return
        if (size := self._size(key)) is None:
            raise base.missing(key)
        yield from self._read_ranges(key, offset, size)

    def objects(self, start: str) -> Iterator[S3Object]:
        """Yields the objects whose keys begin with `start`, in order."""
        bucket = self._bucket
        with bucket.errors():
            paginator = bucket.s3.get_paginator("list_objects_v2")
            for page in paginator.paginate(Bucket=bucket.name, Prefix=bucket.prefix + start):
                for one in page.get("Contents", []):
                    yield S3Object(one["Key"].removeprefix(bucket.prefix), one["Size"], one["ETag"])

    def read_object(self, listed: S3Object) -> Iterator[bytes]:
        """Raises if the object has changed since it was listed. Yields too little if it is gone."""
        if listed.size > _RANGE:
            yield from self._read_ranges(listed.key, 0, listed.size, IfMatch=listed.etag)
        else:
            yield self._read(listed.key, IfMatch=listed.etag) or b""

    def _read_ranges(self, key: str, offset: int, size: int, **options: str) -> Iterator[bytes]:
        with ThreadPoolExecutor(_RANGES_AT_ONCE) as pool:
            ranges: deque[Future[bytes | None]] = deque()
            starts = iter(range(offset, size, _RANGE))
            while True:
                for start in islice(starts, _RANGES_AT_ONCE - len(ranges)):
                    ranges.append(
                        pool.submit(self._read, key, Range=f"bytes={start}-{start + _RANGE - 1}", **options)
                    )
                if not ranges:
                    return
                yield ranges.popleft().result() or b""

    def prune(self, prune: Prune) -> None:
        base.apply_prune(prune, self._folder_names, self._write, self._delete)

    def list_after(self, prefix: str, after: CheckpointId) -> StoreListing:
        return base.make_listing(prefix, after, self._folder_names(prefix), self._read)

    def _folder_names(self, prefix: str) -> list[str]:
        bucket, start = self._bucket, self._bucket.key(prefix) + "/"
        with bucket.errors():
            paginator = bucket.s3.get_paginator("list_objects_v2")
            pages = paginator.paginate(Bucket=bucket.name, Prefix=start, Delimiter="/")
            return [
                found["Prefix"][len(start) : -1] for page in pages for found in page.get("CommonPrefixes", [])
            ]

    def _copy(self, file: base.NewFile) -> bool:
        bucket, source = self._bucket, file.same_as or ""
        with suppress(DeniedError, StorageError):  # Not every service can copy.
            if self._size(source) != file.entry.size:
                return False
            if source != file.key:
                with bucket.errors():
                    origin = {"Bucket": bucket.name, "Key": bucket.key(source)}
                    bucket.s3.copy(origin, bucket.name, bucket.key(file.key), Config=bucket.transfer)
            return True
        return False

    def _size(self, key: str) -> int | None:
        """Lists, because the answer to HEAD does not tell a missing key from a missing bucket."""
        bucket = self._bucket
        with bucket.errors():
            page = bucket.s3.list_objects_v2(Bucket=bucket.name, Prefix=bucket.key(key), MaxKeys=1)
        return next((one["Size"] for one in page.get("Contents", []) if one["Key"] == bucket.key(key)), None)

    def _read(self, key: str, **options: str) -> bytes | None:
        bucket = self._bucket
        with bucket.errors():
            try:
                reply = bucket.s3.get_object(Bucket=bucket.name, Key=bucket.key(key), **options)
                return bytes(reply["Body"].read())
            except bucket.s3.exceptions.NoSuchKey:
                return None

    def _write(self, key: str, content: bytes) -> None:
        with self._bucket.errors():
            self._bucket.s3.put_object(Bucket=self._bucket.name, Key=self._bucket.key(key), Body=content)

    def _delete(self, key: str) -> None:
        for keys in self._bucket.pages(self._bucket.key(key) + "/"):
            self._bucket.delete(keys)


class Bucket:
    """A client for the keys under one `s3://` URL."""

    def __init__(self, url: str, env: Mapping[str, str]) -> None:
        self._url = url
        self.name, _, prefix = url.removeprefix("s3://").partition("/")
        self.prefix = prefix.strip("/") + "/" if prefix.strip("/") else ""
        if not self.name:
            raise InvalidError(f"{url!r} names no bucket: write it like s3://bucket/prefix.")
        try:
            from boto3.s3.transfer import TransferConfig
        except ImportError:
            raise InvalidError(
                f"The store {url} needs boto3 on this machine: {install_hint('s3')}."
            ) from None
        self.transfer = TransferConfig(multipart_chunksize=16 << 20, max_concurrency=4)
        with self.errors():
            try:
                self.s3 = _client(env)
            except ValueError as error:
                raise InvalidError(f"Cannot use {url} ({error}): check AWS_ENDPOINT_URL.") from None

    def pages(self, start: str) -> Iterator[list[str]]:
        """Yields pages of the full keys that begin with `start`."""
        with self.errors():
            for page in self.s3.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=start):
                yield [found["Key"] for found in page.get("Contents", [])]

    def delete(self, keys: list[str]) -> None:
        """Deletes up to one page of full keys."""
        if not keys:
            return
        with self.errors():
            objects = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
            try:
                failures = self.s3.delete_objects(Bucket=self.name, Delete=objects).get("Errors")
            except self.s3.exceptions.ClientError as error:
                # Some stores lack this call, or want a Content-MD5, which boto3 no longer sends.
                if error.response["ResponseMetadata"].get("HTTPStatusCode") not in (400, 405, 411, 501):
                    raise
                failures = None
                for key in keys:
                    self.s3.delete_object(Bucket=self.name, Key=key)
        if failures:
            raise StorageError(
                f"Cannot delete old files in {self._url} ({failures[0].get('Code')}): "
                "check the bucket's policy."
            )

    def key(self, key: str) -> str:
        split_path(key)
        return self.prefix + key

    @contextmanager
    def errors(self) -> Iterator[None]:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError
        from s3transfer.exceptions import RetriesExceededError

        try:
            yield
        except (Boto3Error, BotoCoreError, ClientError, RetriesExceededError) as error:
            raise self._explain(error) from None

    def _explain(self, error: BaseException) -> GangError:
        from boto3.exceptions import Boto3Error
        from botocore import exceptions

        if isinstance(error, Boto3Error) and error.__context__:
            error = error.__context__
        credentials = "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the node's AWS profile"
        if isinstance(error, exceptions.ClientError):
            code = error.response["Error"].get("Code")
            status = error.response["ResponseMetadata"].get("HTTPStatusCode", 500)
            if code == "NoSuchBucket":
                return UnreachableError(
                    f"The bucket of {self._url} does not exist: create it, or check its name."
                )
            if status in (401, 403) or code in ("ExpiredToken", "InvalidToken"):
                return DeniedError(f"{self._url} refused access ({code}): {credentials}.")
            if status == 412:
                return StorageError(f"An object in {self._url} changed while it was being read: try again.")
            if status == 507 or code == "QuotaExceeded":
                return StorageError(f"{self._url} is full ({code}): {FREE_SPACE}.")
            passing = status in (408, 429) or code in ("RequestTimeout", "SlowDown", "OperationAborted")
            if status < 500 and not passing:
                return StorageError(f"{self._url} refused the request ({code}): check the bucket's settings.")
        detail = " ".join(str(error).split())
        if isinstance(
            error,
            exceptions.NoCredentialsError | exceptions.PartialCredentialsError | exceptions.ProfileNotFound,
        ):
            return DeniedError(f"There are no credentials for {self._url} ({detail}): {credentials}.")
        if isinstance(error, exceptions.ParamValidationError):
            return InvalidError(f"{self._url!r} names no valid bucket: write it like s3://bucket/prefix.")
        return UnreachableError(
            f"Cannot reach {self._url} ({detail}): check the network and AWS_ENDPOINT_URL."
        )


def _client(env: Mapping[str, str]) -> Any:
    import boto3
    import botocore.session
    from botocore.config import Config

    session = botocore.session.Session()
    for variable, setting in _SETTINGS.items():
        if env.get(variable):
            session.set_config_variable(setting, env[variable])
    if env.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        session.get_component("credential_provider").remove("iam-role")
    endpoint = env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL") or None
    for setting in _CHECKSUM_SETTINGS:
        # Many other stores refuse or misread the checksums that boto3 adds. gangrun checks digests itself.
        if value := env.get(f"AWS_{setting.upper()}") or (endpoint and "when_required"):
            session.set_config_variable(setting, value)
    return boto3.Session(botocore_session=session).client(
        "s3",
        endpoint_url=endpoint,
        region_name=env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION") or None,
        aws_access_key_id=env.get("AWS_ACCESS_KEY_ID") or None,
        aws_secret_access_key=env.get("AWS_SECRET_ACCESS_KEY") or None,
        aws_session_token=env.get("AWS_SESSION_TOKEN") or None,
        config=Config(connect_timeout=10, retries={"mode": "standard"}, max_pool_connections=16),
    )
