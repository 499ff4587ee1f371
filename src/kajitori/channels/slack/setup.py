"""This module has what an operator supplies: the app's manifest, its tokens, and who may talk and decide."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from kajitori.channels.slack.api import Json
from kajitori.core.errors import UsageError

EVENTS_PATH = "/slack/events"
_MEMBER_ID = re.compile(r"[UW][A-Z0-9]{1,30}")
_MAX_NAME = 35
_SECRETS = {
    "SLACK_BOT_TOKEN": "the Bot User OAuth Token (xoxb-...) under OAuth & Permissions",
    "SLACK_APP_TOKEN": "an app-level token (xapp-...) with connections:write, under Basic Information",
    "SLACK_SIGNING_SECRET": "the Signing Secret under Basic Information",
}


def manifest(name: str = "kajitori", url: str | None = None) -> dict[str, Any]:
    """Returns the Slack app to create: for Socket Mode, or for HTTP events if it has a public `url`."""
    if not 0 < len(name.strip()) <= _MAX_NAME:
        raise UsageError(f"A Slack app's name has 1 to {_MAX_NAME} characters; got {name!r:.80}.")
    address = {}
    if url is not None:
        if not url.startswith("https://"):
            raise UsageError(f"Slack sends events only to an https:// address; got {url!r:.80}.")
        address["request_url"] = url.rstrip("/").removesuffix(EVENTS_PATH) + EVENTS_PATH
    handle = re.sub(r"[^a-z0-9._-]+", "-", name.lower()).strip("-") or "kajitori"
    histories = [f"{kind}:history" for kind in ("channels", "groups", "im")]
    return {
        "display_information": {"name": name},
        "features": {
            "bot_user": {"display_name": handle, "always_online": False},
            "app_home": {"messages_tab_enabled": True, "messages_tab_read_only_enabled": False},
        },
        "oauth_config": {"scopes": {"bot": ["app_mentions:read", "chat:write", "im:write", *histories]}},
        "settings": {
            "event_subscriptions": {**address, "bot_events": ["app_mention", "message.im"]},
            "interactivity": {**address, "is_enabled": True},
            "socket_mode_enabled": url is None,
            "org_deploy_enabled": False,
            "token_rotation_enabled": False,
        },
    }


def secret(name: str) -> str:
    value = os.environ.get(name, "").strip()
    if not value:
        raise UsageError(
            f"{name} is not set. It is {_SECRETS[name]} of your app at api.slack.com/apps. "
            "`kajitori slack --manifest` prints the app to create."
        )
    if not (value.isascii() and value.isprintable()):
        raise UsageError(f"{name} has a line break or a letter that is not ASCII. Copy it again.")
    return value


def member_id(given: str) -> str:
    """Returns `U012AB3CD`, from that or from `slack:U012AB3CD`."""
    member = unicodedata.normalize("NFKC", str(given)).strip().upper().removeprefix("SLACK:")
    if not _MEMBER_ID.fullmatch(member) or (member.isalpha() and member not in str(given)):
        raise UsageError(
            f"{given!r:.80} is not a Slack member ID, such as U012AB3CD. "
            'In Slack, open the profile and choose "Copy member ID".'
        )
    return member


def member_ids(what: str, given: Iterable[str] | None) -> frozenset[str] | None:
    if given is None:
        return None
    if not (members := frozenset(map(member_id, [given] if isinstance(given, str) else given))):
        raise UsageError(f"{what}= is empty, which would allow nobody. List member IDs, or pass None.")
    return members


@dataclass(frozen=True, slots=True)
class AccessList:
    users: frozenset[str] | None
    approvers: frozenset[str] | None

    def may_talk(self, event: Json, team: str, is_shared: bool) -> bool:
        if self.users is not None:
            return event["user"] in self.users
        # In a channel shared with another organisation, only `user_team` is sure to be the writer's own.
        theirs = event.get("user_team") or (None if is_shared else event.get("team") or team)
        return theirs == team

    def deciders(self, owner: str) -> frozenset[str]:
        """An owner who has since been taken off the list decides nothing."""
        if self.approvers is not None:
            return self.approvers
        return frozenset([owner] if self.users is None or owner in self.users else [])
