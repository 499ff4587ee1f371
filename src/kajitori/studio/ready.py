"""This module has Studio's ready workflows. They take paths and local URLs, so `kajitori serve` has none of them."""

from __future__ import annotations

import asyncio
import os
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from kajitori import Agent, KajitoriError, Workflow, current_runtime, step, workflow
from kajitori.apps.audit import ask_audit, audit
from kajitori.apps.digest import Config, Outcome, pipeline
from kajitori.apps.digest.config import for_journal
from kajitori.apps.digest.editor import Reader
from kajitori.apps.mail.command import recording_agent
from kajitori.apps.research import research
from kajitori.language import system_language
from kajitori.terminal.console import say

DIGEST_CONFIG = "digest.yaml"


class _Edition(BaseModel):
    config: Config
    slot: datetime
    reader: Reader


@workflow
async def digest(config: str = DIGEST_CONFIG, send: bool = False) -> Outcome:
    """Make the news digest of the latest of a config's times, unless its archive has it.

    Args:
        config: The file that `kajitori digest init` wrote.
        send: Also deliver it, wherever it has not gone.
    """
    edition = await step(_read_config, config, effect="read")
    return await pipeline.digest(edition.config, edition.slot, edition.reader, send)


async def _read_config(path: str) -> _Edition:
    config = await asyncio.to_thread(lambda: for_journal(Config.read(path)))
    reader = Reader.of(current_runtime().current_models())
    return _Edition(config=config, slot=config.schedule.last().astimezone(config.zone), reader=reader)


def agents(owners: dict[str, str]) -> list[Agent[str]]:
    """Returns the mail agent if a mailbox is set, and enters its user in `owners`."""
    if not (mailbox := os.environ.get("KAJITORI_MAILBOX", "").strip()):
        return []
    sends = bool(os.environ.get("KAJITORI_SMTP", "").strip())
    try:
        agent = recording_agent(mailbox, None, system_language(), sends, None)
    except KajitoriError as error:
        say(f"The mail agent is left out: {error}")
        return []
    from kajitori.apps.mail.agent import archive_of

    owners[agent.name] = archive_of(agent).user
    return [agent]


def workflows() -> list[Workflow[Any]]:
    """Returns those that can work in this folder."""
    return [research, audit, *([digest] if Path(DIGEST_CONFIG).is_file() else [])]


def defined_at(entry: str) -> Workflow[Any] | None:
    """Returns the workflow that a run's entry point names, which is only compared and never loaded."""
    known: list[Workflow[Any]] = [research, audit, ask_audit, digest, pipeline.digest]
    return next((each for each in known if entry == f"{each.function.__module__}:{each.name}"), None)
