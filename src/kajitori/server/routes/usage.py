"""This module serves tokens and cost over time."""

from __future__ import annotations

from collections import defaultdict
from datetime import date, datetime, time, timedelta
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from kajitori.core.config_values import time_zone
from kajitori.core.usage import Usage
from kajitori.journal import spending
from kajitori.journal.journal import current_journal
from kajitori.server.caller import OnlyUser

router = APIRouter(tags=["usage"])


class Spent(BaseModel):
    day: date
    model: str = Field(description="Empty for a guard's or another capability's own calls.")
    agent: str
    usage: Usage = Field(description="`usd` is null if any price is unknown.")


@router.get("/usage")
async def get_usage(
    user: OnlyUser,
    days: Annotated[int, Query(ge=1, le=3_660)] = 30,
    timezone: Annotated[
        str | None, Query(description="Such as Asia/Tokyo. By default, the server's.")
    ] = None,
) -> list[Spent]:
    """Returns one row for each day, model and agent, up to today."""
    zone = time_zone(timezone) if timezone else None
    since = datetime.combine(datetime.now(zone).date() - timedelta(days - 1), time(), zone)
    sums: dict[tuple[date, str, str], Usage] = defaultdict(Usage)
    async for moment, agent, model, usage in spending.since(
        current_journal().database, since.timestamp(), user
    ):
        sums[datetime.fromtimestamp(moment, zone).date(), model, agent] += usage
    return [
        Spent(day=day, model=model, agent=agent, usage=sums[day, model, agent])
        for day, model, agent in sorted(sums)
    ]
