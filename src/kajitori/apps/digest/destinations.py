"""This module hands a digest to a file, to SMTP or to SES, and tells a failure from an outcome that nobody knows."""

from __future__ import annotations

from pathlib import Path

from kajitori import KajitoriError
from kajitori.apps.digest.config import Config
from kajitori.apps.digest.records import Digest
from kajitori.apps.digest.stores import aws_client
from kajitori.text import opener


class NotSent(KajitoriError):
    """This error says that nothing arrived, for certain. A sender that cannot tell raises `TimeoutError`."""


def write_file(pattern: str, digest: Digest) -> None:
    path = Path(pattern.replace("{id}", digest.id))
    formats = {
        ".html": digest.to_html,
        ".htm": digest.to_html,
        ".txt": digest.to_text,
        ".json": digest.model_dump_json,
    }
    content = formats.get(path.suffix.lower(), digest.to_markdown)().encode()
    try:
        # In place, so that it keeps the permissions that a web server may need. It is written again after a crash.
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "wb", opener=opener) as file:
            file.write(content)
    except OSError as error:
        raise NotSent(f"Cannot write {path}: {error.strerror}.") from None


def send_mail(config: Config, sender: str, recipient: str, digest: Digest, attempt: int) -> None:
    """Sends a digest by mail.

    Each attempt has a Message-ID of its own, or a mailbox would hide a digest that was asked for again.
    """
    from kajitori.apps.mail.post import Smtp, compose, message_id_for

    content = compose(
        sender=sender,
        to=[recipient],
        subject=digest.title,
        text=digest.to_text(),
        html=digest.to_html(),
        message_id=message_id_for(f"{config.archive} {digest.id} {recipient} {attempt}", sender),
    )
    if config.mail == "ses":
        _send_by_ses(sender, recipient, content)
    else:
        Smtp.from_env().send(content)


def _send_by_ses(sender: str, recipient: str, content: bytes) -> None:
    client = aws_client("sesv2", attempts=1)  # boto3's own retry could send it twice
    from botocore import exceptions

    before_sending = (
        exceptions.EndpointConnectionError,
        exceptions.ConnectTimeoutError,
        exceptions.ProxyConnectionError,
        exceptions.NoCredentialsError,
        exceptions.CredentialRetrievalError,
    )
    try:
        client.send_email(
            FromEmailAddress=sender,
            Destination={"ToAddresses": [recipient]},
            Content={"Raw": {"Data": content}},
        )
    except exceptions.ClientError as error:
        is_refusal = 400 <= error.response["ResponseMetadata"]["HTTPStatusCode"] < 500
        raise (NotSent if is_refusal else TimeoutError)(f"SES: {str(error).rstrip('.')}.") from None
    except before_sending:
        raise NotSent("SES cannot be reached. Check AWS_REGION and the credentials.") from None
    except exceptions.BotoCoreError:
        raise TimeoutError("The connection to SES broke before it answered.") from None
