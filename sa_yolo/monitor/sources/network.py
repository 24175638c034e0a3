"""Capture a snapshot URL or a stream at a fixed interval."""

import asyncio
import time
from datetime import UTC, datetime
from functools import partial
from http import HTTPStatus

import aiohttp
import numpy as np

from sa_yolo.core.errors import UserError
from sa_yolo.io.image_loading import UnreadableImageError
from sa_yolo.io.streams import read_key_frame, redact_address
from sa_yolo.monitor.config import CameraConfig
from sa_yolo.monitor.http import create_session, describe_network_error, describe_status
from sa_yolo.monitor.sources.captures import Unreachable
from sa_yolo.monitor.sources.channel import MAX_IMAGE_BYTES, OVERSIZED_MESSAGE, SourceChannel, build_image
from sa_yolo.monitor.urls import HTTP_SCHEMES, split_credentials

DEFAULT_INTERVAL_SECONDS = 60.0
_DEFAULT_TIMEOUT_SECONDS = 20.0
_STREAM_CONTENT_TYPES = ("multipart/", "video/", "application/vnd.apple.mpegurl", "application/x-mpegurl")


def run_network_source(camera: CameraConfig, channel: SourceChannel, once: bool, start_delay: float = 0.0) -> None:
    """Submit one capture per interval, starting after `start_delay` seconds, or a single one with `once`."""
    url = str(camera.source)
    label = redact_address(url)
    due_time = time.monotonic() + start_delay
    while not channel.stop_event.wait(max(due_time - time.monotonic(), 0)):
        due_time = time.monotonic() + (camera.interval or DEFAULT_INTERVAL_SECONDS)
        try:
            content = _fetch_image(url, camera.timeout or _DEFAULT_TIMEOUT_SECONDS)
            channel.submit_capture(partial(build_image, camera.name, datetime.now(UTC), content, label))
        except UserError as error:
            channel.submit_capture(partial(Unreachable, camera.name, f"{label}: {error}"))
        if once:
            return


def _fetch_image(url: str, timeout: float) -> bytes | np.ndarray:
    try:
        is_http = url.partition(":")[0] in HTTP_SCHEMES
        content = asyncio.run(asyncio.wait_for(_download_snapshot(url, timeout), timeout)) if is_http else None
        return read_key_frame(url, timeout) if content is None else content
    except UserError:
        raise
    except Exception as error:  # no response of one camera may stop the others, or print its URL in a traceback
        raise UnreadableImageError(describe_network_error(error)) from None


async def _download_snapshot(url: str, timeout: float) -> bytes | None:
    """Return the response body, or None if `url` serves a stream."""
    url, credentials = split_credentials(url)
    async with create_session(timeout) as session:
        middlewares = (aiohttp.DigestAuthMiddleware(*credentials),) if credentials else ()
        get = partial(session.get, url, allow_redirects=not credentials)
        response = await get(middlewares=middlewares)
        challenges = " ".join(response.headers.getall("WWW-Authenticate", ())).lower()
        # Basic authentication discloses the password, so it is used only if the camera offers no digest.
        if credentials and response.status == HTTPStatus.UNAUTHORIZED and "digest " not in challenges:
            response.close()
            response = await get(headers={"Authorization": aiohttp.encode_basic_auth(*credentials)})
        async with response:
            if response.status != HTTPStatus.OK:
                raise UnreadableImageError(describe_status(response.status))
            if response.content_type.startswith(_STREAM_CONTENT_TYPES):
                return None
            content = bytearray()
            async for chunk in response.content.iter_any():
                content += chunk
                if max(len(content), response.content_length or 0) > MAX_IMAGE_BYTES:
                    raise UnreadableImageError(OVERSIZED_MESSAGE)
            return bytes(content)
