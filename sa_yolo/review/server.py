"""The review's HTTP server. It listens on loopback, accepts only its own page, and serves only the dataset's images."""

import asyncio
import hmac
import json
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

from sa_yolo import viewer
from sa_yolo.core.errors import UserError
from sa_yolo.inspection.area import marks
from sa_yolo.reports.builder import refresh_report
from sa_yolo.reports.camera_panel import serialize_camera_statuses
from sa_yolo.review import dataset_export, messages, queues
from sa_yolo.review.assistant import SegmentAssistant
from sa_yolo.review.dataset import ReviewImage
from sa_yolo.review.results import load_updated_evidence
from sa_yolo.review.segment_handlers import SegmentHandlers
from sa_yolo.review.session import EditConflictError, ReviewSession
from sa_yolo.segmentation.segmenter import SamLoader
from sa_yolo.storage.review_records import MAX_NOTE_LENGTH

HOST = "127.0.0.1"
_STATIC_FILES = {
    path.name: path
    for path in (
        *Path(__file__).with_name("page").iterdir(),
        *(viewer.SCRIPT_PATH, viewer.STYLE_PATH, viewer.CAMERA_SCRIPT_PATH, viewer.CAMERA_STYLE_PATH),
    )
}
_IDENTIFICATION_TIMEOUT_SECONDS = 1  # after this, a queue's `is_done` flags are provisional
_MAX_REQUEST_BYTES = 2**23
_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class ReviewLinks(NamedTuple):
    reusable: str
    # Redirects to `reusable` once. It is for launching a browser, whose command line other accounts can read.
    single_use: str


@asynccontextmanager
async def serve_review(
    session: ReviewSession, port: int = 0, segmenter_loader: SamLoader | None = None
) -> AsyncIterator[ReviewLinks]:
    """Serve the review page until the block ends.

    Args:
        session: The review to serve.
        port: The port on 127.0.0.1, or 0 for any free port.
        segmenter_loader: Provides the model behind the Segment tool, when that is first selected. By default SAM 2.1.

    Yields:
        The page's URLs, which contain the access tokens.

    Example:
        >>> async with serve_review(session) as links:  # doctest: +SKIP
        ...     print(links.reusable)
        ...     await asyncio.Event().wait()
    """
    try:
        listener = socket.create_server((HOST, port))
    except (OSError, OverflowError):
        raise UserError(f"Port {port} is in use or not allowed. Choose another --port, or omit it.") from None
    port = listener.getsockname()[1]
    # The token is in the path, not in a cookie, because a browser sends cookies to every port of a host.
    token = secrets.token_urlsafe(24)
    single_use_token = secrets.token_urlsafe(24)
    application = web.Application(
        middlewares=[_create_auth_middleware(token, single_use_token, port), _convert_errors],
        client_max_size=_MAX_REQUEST_BYTES,
    )
    identification = asyncio.create_task(_identify_reviewed_images(session))
    application.add_routes(_ReviewHandlers(session, identification).build_routes())
    assistant = SegmentAssistant(segmenter_loader or SamLoader(), session.image_loader)
    application.add_routes(SegmentHandlers(assistant, session.dataset.images).build_routes())
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=2)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield ReviewLinks(f"http://{HOST}:{port}/{token}/", f"http://{HOST}:{port}/{single_use_token}/")
    finally:
        identification.cancel()
        assistant.close()
        await runner.cleanup()
        listener.close()


async def _identify_reviewed_images(session: ReviewSession) -> None:
    """Match the stored reviews with the files in the background, so that the page opens at once."""
    identities = session.resolver.identify_reviewed_images()
    while await asyncio.to_thread(next, identities, None):
        pass
    session.record_content_ids()


def _create_auth_middleware(
    token: str, single_use_token: str, port: int
) -> Callable[..., Awaitable[web.StreamResponse]]:
    """Require the token. The Host check prevents DNS rebinding, and the Origin check cross-site requests."""
    suffix = "" if port == 80 else f":{port}"
    hosts = {f"{HOST}{suffix}", f"localhost{suffix}"}
    is_single_use_token_spent = False

    @web.middleware
    async def authorize_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        nonlocal is_single_use_token_spent
        host = request.headers.get("Host")
        is_same_origin = host in hosts and request.headers.get("Origin") in (None, f"http://{host}")
        provided_token = request.raw_path.removeprefix("/").partition("/")[0].encode(errors="replace")
        if (
            is_same_origin
            and not is_single_use_token_spent
            and hmac.compare_digest(provided_token, single_use_token.encode())
        ):
            is_single_use_token_spent = True
            raise web.HTTPFound(f"/{token}/")
        if not (is_same_origin and hmac.compare_digest(provided_token, token.encode())):
            return web.Response(
                status=403, text="Open the link that `sa-yolo review` printed.", headers=_SECURITY_HEADERS
            )
        response = await handler(request)
        response.headers.update(_SECURITY_HEADERS)
        return response

    return authorize_request


@web.middleware
async def _convert_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except UserError as error:
        return web.json_response({"message": str(error)}, status=409 if isinstance(error, EditConflictError) else 400)
    except OSError as error:
        return web.json_response({"message": f"{error.filename or 'The disk'}: {error.strerror}."}, status=500)


class _ReviewHandlers:
    """Request handlers. Only the event loop's thread uses the session; image and file work runs on other threads."""

    def __init__(self, session: ReviewSession, identification: asyncio.Task[None]) -> None:
        self._session = session
        self._identification = identification
        self._image_loader = session.image_loader
        self._evidence_lock = asyncio.Lock()

    def build_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/{token}", self._redirect_with_slash),
            web.get("/{token}/", self._get_static_file),
            web.get("/{token}/page/{name}", self._get_static_file),
            web.get("/{token}/overview", self._get_overview),
            web.get("/{token}/cameras", self._get_cameras),
            web.get("/{token}/queues/{name:findings|near|next|photos}", self._get_queue),
            web.get("/{token}/images/{index:[0-9]{1,9}}", self._get_image_state),
            web.post("/{token}/images/{index:[0-9]{1,9}}", self._post_edits),
            web.post("/{token}/images/{index:[0-9]{1,9}}/scale", self._post_scale),
            web.get("/{token}/pictures/{index:[0-9]{1,9}}", self._get_jpeg),
            web.post("/{token}/classes", self._post_class),
            web.post("/{token}/classes/rename", self._post_class_rename),
            web.post("/{token}/classes/remove", self._post_class_removal),
            web.post("/{token}/report", self._post_report),
            web.post("/{token}/exports/{format}", self._post_export),
        ]

    async def _identify_requested_image(self, request: web.Request) -> ReviewImage:
        image_index = int(request.match_info["index"])
        if image_index >= len(self._session.dataset.images):
            raise web.HTTPNotFound
        image = self._session.dataset.images[image_index]
        if self._session.resolver.get_identity(image) is None:
            await asyncio.to_thread(self._session.resolver.identify_image, image)
        return image

    async def _redirect_with_slash(self, request: web.Request) -> web.Response:
        raise web.HTTPFound(f"{request.raw_path}/")

    async def _get_static_file(self, request: web.Request) -> web.Response:
        path = _STATIC_FILES.get(request.match_info.get("name", "index.html"))
        if path is None:
            raise web.HTTPNotFound
        return web.Response(body=path.read_bytes(), content_type=_CONTENT_TYPES[path.suffix], charset="utf-8")

    async def _reload_session(self) -> None:
        async with self._evidence_lock:
            if latest := await asyncio.to_thread(load_updated_evidence, self._session.dataset):
                self._session.merge_evidence(latest)
        self._session.reload_decisions()

    async def _get_overview(self, request: web.Request) -> web.Response:
        await self._reload_session()
        return web.json_response(messages.serialize_overview(self._session))

    async def _get_cameras(self, request: web.Request) -> web.Response:
        return web.json_response(await asyncio.to_thread(serialize_camera_statuses, self._session.dataset.directory))

    async def _get_queue(self, request: web.Request) -> web.Response:
        await asyncio.wait([self._identification], timeout=_IDENTIFICATION_TIMEOUT_SECONDS)
        session = self._session
        await self._reload_session()
        name = request.match_info["name"]
        if name in ("findings", "near"):
            return web.json_response(queues.build_triage_queue(session, near_misses=name == "near"))
        entries = queues.build_image_queue(session)
        if name == "next":
            entries = await asyncio.to_thread(queues.build_active_learning_queue, session.dataset, entries)
        return web.json_response(entries)

    async def _get_image_state(self, request: web.Request) -> web.Response:
        image = await self._identify_requested_image(request)
        self._session.reload_decisions()
        return web.json_response(messages.serialize_image(self._session, image))

    async def _post_edits(self, request: web.Request) -> web.Response:
        image = await self._identify_requested_image(request)
        try:
            payload = json.loads(await request.read())
            edits = [messages.parse_box_edit(box) for box in payload["boxes"]]
            check = messages.parse_check_edit(payload)
            check_revision = int(payload["checkRevision"]) if "checkRevision" in payload else None
        except (ValueError, LookupError, TypeError, OverflowError):
            raise UserError('Invalid edit: expected a JSON object with a list of valid "boxes".') from None
        if check and payload["checked"] is True:
            check = check._replace(file=await asyncio.to_thread(self._image_loader.ensure_training_file, image))
        self._session.apply_edits(image, edits, check, check_revision)
        return web.json_response(messages.serialize_image(self._session, image))

    async def _post_scale(self, request: web.Request) -> web.Response:
        image = await self._identify_requested_image(request)
        dataset = self._session.dataset
        if dataset.report_directory is None:
            raise UserError(f"A scale requires the results of `sa-yolo predict`, and {dataset.directory} has none.")
        entry = {name: await messages.read_field(request, name, list) for name in ("points", "size_m")}
        scale_marks = marks.ScaleMarks.from_mapping(entry, dataset.directory, "Scale")
        scale_marks.check_image_size(image.width, image.height, "Scale")
        file = await asyncio.to_thread(self._image_loader.ensure_training_file, image)
        marks.save_scale_marks(dataset.directory / marks.FILE_NAME, scale_marks._replace(image=file))
        return web.json_response({"message": "Saved. The next report has square metres for every image of this view."})

    async def _get_jpeg(self, request: web.Request) -> web.Response:
        image = await self._identify_requested_image(request)
        try:
            x1, y1, x2, y2 = map(int, request.query.get("region", f"0,0,{image.width},{image.height}").split(","))
        except ValueError:
            raise UserError(f"region requires four integers x1,y1,x2,y2, got {request.query['region']!r}.") from None
        if not (0 <= x1 < x2 <= image.width and 0 <= y1 < y2 <= image.height):
            raise UserError(f"region {x1},{y1},{x2},{y2} is empty or outside the {image.width}x{image.height} image.")
        jpeg = await asyncio.to_thread(self._image_loader.encode_jpeg, image, (x1, y1, x2, y2))
        return web.Response(body=jpeg, content_type="image/jpeg")

    async def _post_class(self, request: web.Request) -> web.Response:
        return self._respond_with_class(self._session.add_class(await _read_text_field(request, "name")))

    async def _post_class_rename(self, request: web.Request) -> web.Response:
        name, new_name = await _read_text_field(request, "name"), await _read_text_field(request, "newName")
        return self._respond_with_class(self._session.rename_class(name, new_name))

    async def _post_class_removal(self, request: web.Request) -> web.Response:
        self._session.remove_class(await _read_text_field(request, "name"))
        return self._respond_with_class(None)

    def _respond_with_class(self, name: str | None) -> web.Response:
        return web.json_response({"name": name, "overview": messages.serialize_overview(self._session)})

    async def _post_report(self, request: web.Request) -> web.Response:
        dataset = self._session.dataset
        if dataset.report_directory is None:
            raise UserError(f"A report requires the results of `sa-yolo predict`, and {dataset.directory} has none.")
        await asyncio.to_thread(refresh_report, dataset.report_directory)
        return web.json_response({"message": f"Updated the report and the CSV files in {dataset.report_directory}."})

    async def _post_export(self, request: web.Request) -> web.Response:
        format = request.match_info["format"]
        if format not in dataset_export.FORMATS:
            raise web.HTTPNotFound
        await asyncio.shield(self._identification)
        self._session.reload_decisions()
        job = dataset_export.DatasetExportJob(self._session, format)
        return web.json_response({"message": str(await asyncio.to_thread(job.write_export, None))})


async def _read_text_field(request: web.Request, name: str) -> str:
    return await messages.read_field(request, name, lambda value: messages.parse_text(value, MAX_NOTE_LENGTH))
