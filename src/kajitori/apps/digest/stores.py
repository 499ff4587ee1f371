"""This module keeps an archive's files in a folder, or in S3. Either can create a file only if there is none."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock

from kajitori import KajitoriError, UsageError
from kajitori.text import save

_making_clients = threading.Lock()  # boto3's default session is not safe across threads


class ArchiveError(KajitoriError):
    """This error says that the archive cannot be read or written."""


class BlobStore(Protocol):
    """A BlobStore keeps files by key. A key is a relative path with `/`. A reader sees a whole file or none."""

    def read(self, key: str) -> bytes | None: ...

    def write(self, key: str, content: bytes) -> None: ...

    def create(self, key: str, content: bytes) -> bool:
        """Creates a file, or returns False if the key holds something else. Of racing processes, one succeeds."""

    def names(self, folder: str) -> list[str]:
        """Returns the sorted names of the files in a folder."""


def open_store(location: str) -> BlobStore:
    if location.lower().startswith("s3://"):
        bucket, _, prefix = location[len("s3://") :].partition("/")
        return Bucket(bucket, prefix)
    if "://" in location:
        raise UsageError(
            f"The archive is a folder or s3://bucket/prefix; got {location.partition(':')[0]}://."
        )
    return Folder(Path(location).expanduser())


def aws_client(service: str, *, attempts: int = 3) -> Any:
    try:
        import boto3
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError
    except ImportError:
        raise UsageError("S3 and SES need the extra `aws`: pip install 'kajitori[aws]'.") from None
    retries = {"total_max_attempts": attempts, "mode": "standard"}
    try:
        with _making_clients:
            return boto3.client(
                service,
                region_name=os.environ.get("AWS_REGION") or None,
                config=Config(retries=retries, connect_timeout=10, read_timeout=30),
            )
    except (BotoCoreError, ValueError) as error:
        raise UsageError(f"Cannot use AWS: {error} Check AWS_REGION and the credentials.") from None


class Folder:
    def __init__(self, root: Path) -> None:
        self._root = root

    def read(self, key: str) -> bytes | None:
        with self._explained(), contextlib.suppress(FileNotFoundError):
            return (self._root / key).read_bytes()
        return None

    def write(self, key: str, content: bytes) -> None:
        with self._explained():
            save(self._root / key, content)

    def create(self, key: str, content: bytes) -> bool:
        with self._explained():
            self._root.mkdir(parents=True, exist_ok=True)
            with FileLock(self._root / ".lock", timeout=60):
                if (taken := self.read(key)) is not None:
                    return taken == content
                save(self._root / key, content)
                if os.name == "posix":  # a claim must outlive a power cut, and so must its name
                    folder = os.open((self._root / key).parent, os.O_RDONLY)
                    try:
                        os.fsync(folder)
                    finally:
                        os.close(folder)
                return True

    def names(self, folder: str) -> list[str]:
        with self._explained(), contextlib.suppress(FileNotFoundError):
            return sorted(name for name in os.listdir(self._root / folder) if not name.startswith("."))
        return []

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = error.strerror or "it is locked"
            raise ArchiveError(f"Cannot use the archive {self._root}: {cause}. Check `archive`.") from None


class Bucket:
    def __init__(self, bucket: str, prefix: str) -> None:
        self._client = aws_client("s3")
        self._bucket, self._prefix = bucket, f"{prefix.strip('/')}/".lstrip("/")

    def read(self, key: str) -> bytes | None:
        with self._explained(), contextlib.suppress(self._client.exceptions.NoSuchKey):
            return bytes(self._client.get_object(Bucket=self._bucket, Key=self._prefix + key)["Body"].read())
        return None

    def write(self, key: str, content: bytes) -> None:
        with self._explained():
            self._put(key, content)

    def create(self, key: str, content: bytes) -> bool:
        with self._explained():
            for attempt in range(5):
                try:
                    self._put(key, content, IfNoneMatch="*")
                    return True
                except self._client.exceptions.ClientError as error:
                    code = error.response["Error"].get("Code")
                    if code == "PreconditionFailed":
                        # When an answer is lost, boto3 tries again and runs into our own object.
                        return self.read(key) == content
                    if code != "ConditionalRequestConflict":
                        raise
                time.sleep(0.1 * 2**attempt)
        raise ArchiveError(f"S3 keeps reporting a conflict over {key}. Try again.")

    def names(self, folder: str) -> list[str]:
        start = f"{self._prefix}{folder}/"
        with self._explained():
            pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=start)
            return sorted(each["Key"][len(start) :] for page in pages for each in page.get("Contents", []))

    def _put(self, key: str, content: bytes, **conditions: str) -> None:
        place = {"Bucket": self._bucket, "Key": self._prefix + key}
        self._client.put_object(**place, Body=content, ContentType="application/json", **conditions)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except (BotoCoreError, ClientError) as error:
            raise ArchiveError(
                f"Cannot use the archive s3://{self._bucket}/{self._prefix}: {str(error).rstrip('.')}. "
                "Check the bucket, the region and the credentials."
            ) from None
