"""The order and the cache of the embeddings behind the Segment tool."""

import asyncio
from contextlib import closing

import pytest

from sa_yolo.review.assistant import MAX_CACHED_EMBEDDINGS, SegmentAssistant, SegmentTarget
from sa_yolo.segmentation.segmenter import Prompt
from tests.review.support import create_polygon_results, open_session
from tests.segmentation.support import FakeLoader

WHOLE_IMAGE = (0, 0, 320, 240)
CLICK = Prompt(None, ((55, 110, True),))


@pytest.fixture
def started():
    loader = FakeLoader()
    with (
        open_session(create_polygon_results()) as session,
        closing(SegmentAssistant(loader, session.image_loader)) as assistant,
    ):
        assert asyncio.run(assistant.start_segmenter(allow_download=False)) == "ready"
        yield assistant, loader.segmenter, session.dataset.images


def test_prompt_reuses_prefetched_embedding(started):
    assistant, segmenter, images = started
    targets = [SegmentTarget(image, WHOLE_IMAGE, is_object=False) for image in images]
    asyncio.run(assistant.prefetch_embeddings(targets))
    assistant._executor.submit(int).result()
    assert len(segmenter.encoded_shapes) == 2
    assert [len(asyncio.run(assistant.predict_polygons(target, CLICK))) for target in targets] == [2, 2]
    assert len(segmenter.encoded_shapes) == 2


def test_prompt_overtakes_queued_prefetches(started):
    assistant, segmenter, images = started
    targets = [SegmentTarget(images[0], (x, 0, x + 20, 20), is_object=True) for x in range(0, 300, 50)]
    segmenter.may_encode.clear()

    async def click_during_prefetch():
        asyncio.get_running_loop().call_later(0.2, segmenter.may_encode.set)
        prompt = assistant.predict_polygons(SegmentTarget(images[1], WHOLE_IMAGE, is_object=False), CLICK)
        await asyncio.gather(assistant.prefetch_embeddings(targets), prompt, assistant.prefetch_embeddings(targets[1:]))

    asyncio.run(click_during_prefetch())
    assert segmenter.encoded_shapes.index((240, 320)) <= 1


def test_cache_evicts_least_recently_used_embedding(started):
    assistant, segmenter, images = started
    corners = [(x, y) for x in range(40, 280, 40) for y in range(40, 200, 40)][: MAX_CACHED_EMBEDDINGS + 1]
    for x, y in [*corners, corners[1], corners[0]]:
        asyncio.run(assistant.prefetch_embeddings([SegmentTarget(images[0], (x, y, x + 9, y + 9), is_object=True)]))
    assert len(segmenter.encoded_shapes) == len(corners) + 1
