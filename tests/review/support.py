"""Small results directories, review actions and a server on 127.0.0.1, for the tests of `review`."""

import asyncio
import json
import threading
from contextlib import AsyncExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from sa_yolo.data.detection_dataset import DetectionDataset
from sa_yolo.review.loading import load_review_dataset
from sa_yolo.review.server import serve_review
from sa_yolo.review.session import BoxEdit, CheckEdit, ReviewSession, is_undecided
from tests.segmentation.support import write_stain_image

MARKUP = '<img src=x onerror="document.title=1">'
FRAME = [[[40, 60], [140, 60], [140, 160], [40, 160]], [[80, 100], [100, 100], [100, 120], [80, 120]]]  # with a hole


def build_box_record(name, score, *xyxy):
    return {"class": name, "score": score, "xyxy": list(xyxy)}


def write_random_image(path, seed=0, size=(320, 240), **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    blocks = np.random.default_rng(seed).integers(255, size=(6, 8, 3), dtype=np.uint8)
    Image.fromarray(blocks).resize(size, Image.Resampling.BICUBIC).save(path, **options)


def write_results(images, classes=("tower", "crack", "rust"), directory="found"):
    Path(directory).mkdir(exist_ok=True)
    header = {"format_version": 2, "paths_from": "..", "classes": classes, "equipment": ["tower"], "complete": True}
    header["settings"] = {"thresholds": dict.fromkeys(classes, 0.3)}
    entries = [{"width": 320, "height": 240} | image for image in images]
    Path(directory, "detections.json").write_text(json.dumps(header | {"images": entries, "problems": []}))
    return Path(directory)


def create_flight_results(second_class="rust"):
    """Write results for three images: three findings, a tower, a near miss, and one image with no boxes."""
    for seed, name in enumerate("abc"):
        write_random_image(f"flight/{name}.jpg", seed)
    boxes_a = [build_box_record("tower", 0.99, 5, 5, 300, 230), build_box_record("crack", 0.6, 40, 50, 80, 90)]
    boxes_b = [
        build_box_record("crack", 0.9, 100, 100, 140, 130),
        build_box_record(second_class, 0.4, 200, 20, 260, 60),
    ]
    images = [
        {"path": "flight/a.jpg", "boxes": boxes_a, "near_misses": [build_box_record("crack", 0.2, 150, 150, 190, 180)]},
        {"path": "flight/b.jpg", "boxes": boxes_b},
        {"path": "flight/c.jpg", "boxes": []},
    ]
    return write_results(images, ("tower", "crack", second_class))


def open_session(directory, reviewer="ana", **options) -> closing[ReviewSession]:
    return closing(ReviewSession(load_review_dataset(Path(directory), **options), reviewer))


def build_edit(box, **changes):
    return BoxEdit(box.key, box.revision, "accepted", box.class_name, box.xyxy)._replace(**changes)


def decide_box(session: ReviewSession, image_index, box_index, **changes):
    image = session.dataset.images[image_index]
    session.apply_edits(image, [build_edit(session.list_boxes(image)[box_index], **changes)])


def draw_box(session: ReviewSession, image_index, class_name, xyxy):
    session.apply_edits(
        session.dataset.images[image_index], [BoxEdit(f"drawn {xyxy}", 0, "accepted", class_name, xyxy)]
    )


def mark_checked(session: ReviewSession, image_index):
    """Mark an image as checked as the page does, accepting its undecided boxes."""
    image = session.dataset.images[image_index]
    file = session.image_loader.ensure_training_file(image)
    edits = [build_edit(box) for box in session.list_boxes(image) if is_undecided(box)]
    session.apply_edits(image, edits, CheckEdit(session.get_revision(image), file))


def get_labels_by_stem(dataset: DetectionDataset):
    """Return each image's class names and rounded boxes, keyed by file stem."""
    return {
        image.path.stem: sorted(
            (dataset.class_names[label], *xyxy)
            for label, xyxy in zip(image.instances.labels, image.instances.boxes.round().tolist(), strict=True)
        )
        for image in dataset.images
    }


@contextmanager
def serve_directory(directory, reviewer="ana", **options):
    """Serve a review of `directory`, and yield its reusable URL."""
    with serve_with_links(directory, reviewer, **options) as links:
        yield links.reusable


@contextmanager
def serve_with_links(directory, reviewer="ana", **options):
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    stack = AsyncExitStack()
    with open_session(directory, reviewer) as session:
        thread.start()
        try:
            yield asyncio.run_coroutine_threadsafe(
                stack.enter_async_context(serve_review(session, **options)), loop
            ).result()
        finally:
            asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()


def geotag_image(path):
    """Insert an EXIF segment with a GPS position into a JPEG, without re-encoding it."""
    exif = Image.Exif()
    exif.get_ifd(0x8825).update({1: "N", 2: (46.5, 0, 0), 3: "E", 4: (7.25, 0, 0)})
    segment = exif.tobytes()
    content = Path(path).read_bytes()
    Path(path).write_bytes(content[:2] + b"\xff\xe1" + (len(segment) + 2).to_bytes(2) + segment + content[2:])


def create_repeated_defect_results(status="unchecked", view_count=2, review_time="2020-01-01T00:00:00+00:00"):
    """Write results and the report columns that review reads, for one defect with a view in each image."""
    sources = [f"flight/{name}.jpg" for name in "abc"[:view_count]]
    for seed, source in enumerate(sources):
        write_random_image(source, seed)
    boxes = [build_box_record("crack", 0.9, 40, 50, 80, 90)]
    directory = write_results([{"path": source, "boxes": boxes} for source in sources])
    (directory / "findings.csv").write_text(f"id,status,reviewed_at,defect_id\n1,{status},{review_time},D-17\n")
    rows = "".join(f"1,{source},40.0,50.0,80.0,90.0,,,crack,D-17\n" for source in sources)
    (directory / "sightings.csv").write_text(f"finding,source,x1,y1,x2,y2,frame,page,class,defect_id\n{rows}")
    return directory


def create_polygon_results():
    """Write results for two images of stains. The first has one finding, whose polygon is `FRAME`."""
    for index, name in enumerate("ab"):
        write_stain_image(f"flight/{name}.png", background=220 + index)
    box = build_box_record("crack", 0.9, 40, 60, 140, 160) | {"polygons": FRAME, "area_px": 9600}
    return write_results([{"path": "flight/a.png", "boxes": [box]}, {"path": "flight/b.png", "boxes": []}])
