"""POST events to a URL, signed as the Standard Webhooks specification (standardwebhooks.com) defines."""

import asyncio
import base64
import hmac
import logging
import os
import secrets
import time
from http import HTTPStatus
from pathlib import Path

import aiohttp

from sa_yolo.core.errors import UserError
from sa_yolo.io.streams import redact_address
from sa_yolo.monitor.http import create_session, describe_network_error, describe_status
from sa_yolo.monitor.outbox import OutboxMessage
from sa_yolo.monitor.sinks.base import TIMEOUT_SECONDS, DeliveryError, EventSink, RejectionError

SECRET_VARIABLE = "SA_YOLO_WEBHOOK_SECRET"
SECRET_FILE_NAME = ".webhook-secret"
_SECRET_PREFIX = "whsec_"  # marks a secret in Base64
_UNAVAILABLE_STATUSES = (401, 408, 429, 503, 504)
_BAD_CONTENT_STATUSES = (400, 409, 413, 415, 422)

logger = logging.getLogger(__name__)


class WebhookSink(EventSink):
    """Only a 2xx status acknowledges an event. A redirect is not followed, so no other host receives an image."""

    name = "webhook"

    def __init__(self, url: str, key: bytes) -> None:
        self._url = url
        self._key = key
        self.label = f"webhook {redact_address(url)}"

    def send_message(self, message: OutboxMessage) -> None:
        status = self._post_body(message.id, message.encode_with_crop())
        if status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE and message.crop:
            status = self._post_body(message.id, message.body.encode())
        if 300 <= status < 400:
            raise DeliveryError(f"{describe_status(status)}; redirects are not followed, so use the final URL")
        if status in _UNAVAILABLE_STATUSES:
            raise DeliveryError(describe_status(status))
        if not 200 <= status < 300:
            raise RejectionError(describe_status(status), is_permanent=status in _BAD_CONTENT_STATUSES)

    def _post_body(self, event_id: str, body: bytes) -> int:
        timestamp = int(time.time())
        headers = {
            "Content-Type": "application/json",
            "webhook-id": event_id,
            "webhook-timestamp": str(timestamp),
            "webhook-signature": compute_signature(self._key, event_id, timestamp, body),
        }

        async def send_request() -> int:
            async with (
                create_session(TIMEOUT_SECONDS) as session,
                session.post(self._url, data=body, headers=headers, allow_redirects=False) as response,
            ):
                return response.status

        try:
            return asyncio.run(send_request())
        except aiohttp.ServerDisconnectedError:  # its handler may have crashed on this event
            raise RejectionError("the receiver closed the connection") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise DeliveryError(describe_network_error(error)) from None


def compute_signature(key: bytes, event_id: str, timestamp: int, body: bytes) -> str:
    digest = hmac.digest(key, f"{event_id}.{timestamp}.".encode() + body, "sha256")
    return f"v1,{base64.b64encode(digest).decode()}"


def load_signing_key(directory: Path) -> bytes:
    """Return the key in `SECRET_VARIABLE`. Without one, use a random key that only the owner of `directory` reads."""
    secret, origin = os.environ.get(SECRET_VARIABLE), SECRET_VARIABLE
    if not secret:
        path = directory / SECRET_FILE_NAME
        with open(path, "a+", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if not file.tell():
                file.write(f"{_SECRET_PREFIX}{base64.b64encode(secrets.token_bytes(32)).decode()}\n")
        secret, origin = path.read_text().strip(), str(path)
        logger.info("%s is not set, so webhooks are signed with the generated secret in %s.", SECRET_VARIABLE, path)
    if not secret.startswith(_SECRET_PREFIX):
        return os.fsencode(secret)
    try:
        return base64.b64decode(secret.removeprefix(_SECRET_PREFIX) + "==")  # the padding is optional
    except ValueError:
        raise UserError(f"{origin} starts with {_SECRET_PREFIX}, but the rest is not Base64. Copy it again.") from None
