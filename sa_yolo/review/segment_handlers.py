"""The request handlers of the Segment tool."""

from aiohttp import web

from sa_yolo.core.polygons import serialize_polygons
from sa_yolo.review.assistant import SegmentAssistant
from sa_yolo.review.dataset import ReviewImage
from sa_yolo.review.messages import parse_prompt, parse_segment_target, read_field


class SegmentHandlers:
    """None of these handlers writes: the page saves a polygon as an edit of its box."""

    def __init__(self, assistant: SegmentAssistant, images: list[ReviewImage]) -> None:
        self._assistant = assistant
        self._images = images

    def build_routes(self) -> list[web.RouteDef]:
        return [
            web.post("/{token}/segmenter/start", self._post_start),
            web.post("/{token}/segmenter/targets", self._post_targets),
            web.post("/{token}/segmenter/prompt", self._post_prompt),
        ]

    async def _post_start(self, request: web.Request) -> web.Response:
        allow_download = await read_field(request, "allowDownload", lambda value: value is True)
        return web.json_response({"status": await self._assistant.start_segmenter(allow_download)})

    async def _post_targets(self, request: web.Request) -> web.Response:
        targets = await read_field(
            request, "targets", lambda values: [parse_segment_target(value, self._images) for value in values]
        )
        await self._assistant.prefetch_embeddings(targets)
        return web.json_response({})

    async def _post_prompt(self, request: web.Request) -> web.Response:
        target = await read_field(request, "target", lambda value: parse_segment_target(value, self._images))
        rings = await self._assistant.predict_polygons(target, await read_field(request, "prompt", parse_prompt))
        return web.json_response({"polygons": serialize_polygons(rings)})
