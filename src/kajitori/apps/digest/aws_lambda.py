"""This module runs the digest as an AWS Lambda function: `kajitori.apps.digest.aws_lambda.handler`."""

from __future__ import annotations

import asyncio
import os
import tempfile
from datetime import datetime
from typing import Any

from kajitori import KajitoriError, UsageError
from kajitori.apps.digest.config import Config
from kajitori.apps.digest.pipeline import run_digest
from kajitori.apps.digest.stores import aws_client
from kajitori.text import expand

__all__ = ["handler"]


def handler(event: Any, context: Any = None) -> dict[str, Any]:
    """Makes and delivers a slot's digest, as a Lambda function.

    Raises if a destination may lack the digest. Lambda then tries again, which repeats only what failed.
    """
    model = os.environ.get("KAJITORI_MODEL", "").strip()
    if model.partition("/")[0] in ("", "local"):
        raise UsageError(
            "The local model does not fit in Lambda. Set KAJITORI_MODEL to a hosted one, "
            "such as anthropic/claude-haiku-4-5."
        )
    _load_secrets(os.environ.get("KAJITORI_DIGEST_SECRETS", "").strip())
    config = Config.read(os.environ.get("KAJITORI_DIGEST_CONFIG", "digest.yaml"))
    archive = os.environ.get("KAJITORI_DIGEST_ARCHIVE") or str(config.archive)
    if not expand(archive, "The digest's `archive`").lower().startswith("s3://"):
        raise UsageError("Lambda keeps no files. Set KAJITORI_DIGEST_ARCHIVE to s3://bucket/prefix.")
    slot = _slot(event)
    for name in ("KAJITORI_HOME", "KAJITORI_CACHE"):  # nothing else may be written to
        os.environ.setdefault(name, os.path.join(tempfile.gettempdir(), name.lower()))
    run = asyncio.run(run_digest(config.model_copy(update={"archive": archive}), slot=slot))
    outcome = run.output
    if outcome.problems:
        raise KajitoriError("\n".join(outcome.problems))
    return {
        "id": outcome.digest.id,
        "picks": len(outcome.digest.picks),
        "sent": [each.destination for each in outcome.deliveries if each.is_new],
        "failed_sources": [source.name for source in outcome.digest.failures],
        "usage": run.usage.to_data(),
    }


def _slot(event: Any) -> datetime | None:
    """Returns the scheduled time, which every retry repeats. A call by hand has none, and gets the config's latest."""
    stated = (event.get("scheduled_time") or event.get("time")) if isinstance(event, dict) else None
    try:
        return None if stated is None else datetime.fromisoformat(stated)
    except (ValueError, TypeError):
        raise UsageError(
            f"scheduled_time is a time such as 2026-01-01T21:30:00Z; got {stated!r:.60}."
        ) from None


def _load_secrets(path: str) -> None:
    """Sets a variable from each SSM parameter under the path, anew each time so that keys can rotate."""
    if not path:
        return
    client = aws_client("ssm")
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        for page in client.get_paginator("get_parameters_by_path").paginate(Path=path, WithDecryption=True):
            for parameter in page["Parameters"]:
                os.environ[parameter["Name"].rpartition("/")[2]] = parameter["Value"]
    except (BotoCoreError, ClientError) as error:
        raise KajitoriError(f"Cannot read the SSM parameters under {path}: {error}") from None
