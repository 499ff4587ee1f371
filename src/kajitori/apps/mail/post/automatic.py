"""This module tells mail that a program sent, and that should get no answer, from mail that a person wrote."""

from __future__ import annotations

import re
from email.message import Message

from kajitori.apps.mail.post.headers import parameter
from kajitori.apps.mail.post.message import Address, Automatic

_DAEMON = re.compile(r"mailer[-_]?daemon|post_?master", re.I)
_NO_REPLY = re.compile(r"(^|[-_.+])(no|do[-_.]?not)[-_.]?reply($|[-_.+])", re.I)
_FAILURE = re.compile(
    r"undeliver(able|ed)|returned mail|failure notice|delivery (status notification|failure)"
    r"|mail (delivery (failed|failure)|system error)|配信不能|メールエラー通知|メッセージを配信できません",
    re.I,
)
_AWAY = re.compile(
    r"(auto(matic)?[- ]?(reply|response)|out of (the )?office( auto ?reply)?|自動(応答|返信)|不在通知)\s?([:：]|$)"
    r"|[\[【](auto[- ]?reply|自動(応答|返信)(メール)?)[\]】]",
    re.I,
)


def automatic(root: Message, sender: Address | None, subject: str) -> Automatic | None:
    """Tells what kind of automatic mail a message is, if any.

    Only the outer message counts: a person may forward a bounce, or ask about one.
    """

    def header(name: str) -> str:
        return str(root.get(name, "")).partition(";")[0].strip().lower()

    local = sender.address.partition("@")[0] if sender else ""
    is_report = root.get_content_type() == "multipart/report"
    report = parameter(root, "report-type").lower() if is_report else ""
    has_no_return = header("return-path") == "<>"
    is_submitted = header("auto-submitted") not in ("", "no")
    is_no_reply = bool(_NO_REPLY.search(local))
    if report.endswith("delivery-status") or "x-failed-recipients" in root or _DAEMON.fullmatch(local):
        return "bounce"
    if _FAILURE.match(subject) and (has_no_return or is_submitted or is_no_reply or not sender):
        return "bounce"
    if (
        is_report
        or header("auto-submitted").startswith("auto-replied")
        or header("precedence") == "auto_reply"
        or any(name in root for name in ("x-autoreply", "x-autorespond"))
        or _AWAY.match(subject)
    ):
        return "auto-reply"
    is_list = (
        header("precedence") in ("bulk", "junk", "list") or "list-id" in root or "list-unsubscribe" in root
    )
    # A contact form writes from no-reply, and names the person in Reply-To.
    return (
        "bulk"
        if is_list or is_submitted or has_no_return or (is_no_reply and "reply-to" not in root)
        else None
    )
