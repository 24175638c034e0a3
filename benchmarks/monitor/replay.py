"""Replay synthetic timelines on real backgrounds, and count the events against the ground truth.

Without --model, the stains are synthetic and the detector is simulated. With it, they are the datasets' own polygons.
"""

import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from benchmarks.harness.report import BenchmarkReport, Row, build_argument_parser
from benchmarks.monitor.arguments import add_model_arguments, build_model_config
from benchmarks.monitor.simulation import DetectorErrors, SimulatedCamera, Stain, create_capture, simulate_detections
from sa_yolo.core.boxes import compute_pairwise_ioa, compute_pairwise_iou
from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.core.polygons import compute_polygon_area, compute_polygon_bounds, fill_polygons
from sa_yolo.data.formats import read_dataset
from sa_yolo.io.images import decode_image
from sa_yolo.monitor.config import CameraConfig, WatchConfig
from sa_yolo.monitor.events import AlarmEvent
from sa_yolo.monitor.runner import load_watch_model
from sa_yolo.monitor.watcher import WatchModel, open_watcher
from sa_yolo.system.threads import limit_threads

IMAGE_COUNT = 60  # per replay
DEADLINE = 3  # images, including the first that shows a change
_MIN_INTERVAL = 10  # images between two changes of a stain
_EVENT_TYPES = ("defect.new", "defect.grown", "defect.cleared")
_REPLAY_COUNTS = {"full": 60, "quick": 12, "tiny": 1}


class Timeline(NamedTuple):
    """A stain, and the indices of the images in which it appears, has grown 1.5 times, and is gone."""

    stain: Stain
    indices: list[int]

    def get_stain(self, index: int) -> Stain | None:
        stage = np.searchsorted(self.indices, index, "right")
        return (None, self.stain, self.stain.scale_area(1.5), None)[stage]


def create_timeline(stain: Stain, generator: np.random.Generator) -> Timeline:
    return Timeline(stain, np.cumsum(generator.integers(_MIN_INTERVAL, _MIN_INTERVAL + 7, 3)).tolist())


def create_synthetic_scene(image: LabelledImage, generator: np.random.Generator) -> tuple[np.ndarray, list[Stain]]:
    """Return the image with a synthetic stain for each half, 6% to 16% of the width across."""
    background = decode_image(image.path)
    size = np.array(background.shape[1::-1])
    centres = generator.uniform([[0.15, 0.25], [0.65, 0.25]], [[0.35, 0.75], [0.85, 0.75]]) * size
    return background, [Stain.from_ellipse(xy, size[0] * generator.uniform(0.03, 0.08), generator) for xy in centres]


def create_real_scene(image: LabelledImage) -> tuple[np.ndarray, list[Stain]]:
    """Return the image with its labelled stains inpainted, and the largest of them, which grows to its real size."""
    source = decode_image(image.path)
    rings = [ring for rings in image.instances.polygons if rings for ring in rings]
    mask = np.any([fill_polygons([ring], image.width, image.height) for ring in rings], axis=0)
    background = cv2.inpaint(source, cv2.dilate(mask.astype(np.uint8), np.ones((13, 13))), 3, cv2.INPAINT_TELEA)
    ring = max(rings, key=lambda ring: compute_polygon_area([ring]))
    return background, [Stain(ring, source=source, area_factor=1 / 1.5)]


def run_replay(image: LabelledImage, seed: int, model: WatchModel | None, has_masks: bool) -> Iterator[Row]:
    """Yield a row per true change, and per event that none explains. Every fourth replay switches to infrared."""
    generator = np.random.default_rng(seed)
    background, stains = create_real_scene(image) if model else create_synthetic_scene(image, generator)
    timelines = [create_timeline(stain, generator) for stain in stains]
    camera = SimulatedCamera(background, seed)
    night_index = generator.integers(5, IMAGE_COUNT) if seed % 4 == 3 else IMAGE_COUNT
    detections = Instances.create_empty()
    events: list[tuple[int, AlarmEvent]] = []
    is_hidden = np.zeros((len(timelines), IMAGE_COUNT), bool)
    is_detected = np.zeros_like(is_hidden)
    boxes = np.array([compute_polygon_bounds([item.stain.scale_area(1.5).scaled_ring]) for item in timelines])
    with tempfile.TemporaryDirectory() as name:
        config = WatchConfig(Path(), Path(name), (CameraConfig("camera", "replay"),))
        with open_watcher(
            config, lambda: WatchModel(lambda _: detections, model.class_names if model else ["stain"])
        ) as watcher:
            current: list[Stain] = []
            for index in range(IMAGE_COUNT):
                if any(index in timeline.indices for timeline in timelines):
                    current = list(filter(None, (timeline.get_stain(index) for timeline in timelines)))
                camera.is_infrared = index >= night_index
                rendering = camera.render_image(current)
                detections = (
                    model.detect(rendering.pixels)
                    if model
                    else simulate_detections(rendering, DetectorErrors(), generator, has_masks)
                )
                is_hidden[:, index] = compute_pairwise_ioa(boxes, rendering.distractors).max(axis=1, initial=0) > 0.1
                is_detected[:, index] = compute_pairwise_iou(boxes, detections.boxes).max(axis=1, initial=0) > 0.3
                events += [
                    (index, event)
                    for event in watcher.process_capture(create_capture("camera", rendering.pixels, index))
                ]

    common = {"seed": seed, "background": image.path.name}
    for timeline, box, hidden, detected in zip(timelines, boxes, is_hidden, is_detected, strict=True):
        for event_type, start, end in zip(
            _EVENT_TYPES, timeline.indices, [*timeline.indices[1:], IMAGE_COUNT], strict=True
        ):
            matches = [item for item in events if start <= item[0] < end and _is_event_at(item[1], event_type, box)]
            events = [item for item in events if item not in matches[:1]]
            yield common | {
                "type": event_type,
                "image": start,
                "event_count": len(matches),
                "latency": matches[0][0] - start + 1 if matches else None,
                "is_obscured": bool(hidden[start : start + DEADLINE].any()),
                "detected_fraction": float(detected[start:end].mean()),
            }
    yield from (
        common | {"type": f"false {event.type}", "image": index, "reason": event.fields.get("reason")}
        for index, event in events
    )


def summarize_rows(rows: list[Row], image_count: int) -> tuple[list[Row], list[Row]]:
    """Return the table of true changes, and that of false events."""
    changes = []
    for event_type in _EVENT_TYPES:
        group = [row for row in rows if row["type"] == event_type]
        timely = [row for row in group if row["event_count"] == 1 and row["latency"] <= DEADLINE]
        changes.append(
            {
                "change": event_type,
                "count": len(group),
                "one_event": sum(row["event_count"] == 1 for row in group),
                "within_3": len(timely),
                "unobscured": sum(not row["is_obscured"] for row in group),
                "unobscured_within_3": sum(not row["is_obscured"] for row in timely),
                "detected_in_half": sum(row["detected_fraction"] >= 0.5 for row in group),
            }
        )
    counts = Counter(row["type"] for row in rows if row["type"].startswith("false"))
    initial_count = sum(row["type"].startswith("false") and row["image"] < _MIN_INTERVAL for row in rows)
    rates = {"images": image_count, "per_1000": 1000 * counts.total() / image_count}
    return changes, [{**rates, **counts, "before_any_change": initial_count}]


def _is_event_at(event: AlarmEvent, event_type: str, box: np.ndarray) -> bool:
    return event.type == event_type and compute_pairwise_iou(box[None], np.array([event.fields["xyxy"]]))[0, 0] > 0.2


def main(arguments: list[str] | None = None) -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("data", type=Path, nargs="+", help="datasets whose images are the backgrounds")
    parser.add_argument("--split", default="test", help="the rules were tuned on val")
    add_model_arguments(parser, "--model")
    parser.add_argument("--replays", type=int, help="the number of replays")
    parser.add_argument("--seed", type=int, default=1000, help="of the first replay; the rules were tuned below 1000")
    options = parser.parse_args(arguments)
    model = options.model and load_watch_model(build_model_config(options))
    datasets = [read_dataset(path).splits[options.split] for path in options.data]
    seeds = range(options.seed, options.seed + (options.replays or _REPLAY_COUNTS[options.effort]))
    rows = []
    with limit_threads(1):
        for seed in seeds:
            generator = np.random.default_rng([seed, 1])
            images = datasets[generator.integers(len(datasets))]
            rows += run_replay(images[generator.integers(len(images))], seed, model, has_masks=generator.random() < 0.5)
    changes, false_events = summarize_rows(rows, IMAGE_COUNT * len(seeds))
    BenchmarkReport("replay", options).finish(rows, {"True changes": changes, "False events": false_events})


if __name__ == "__main__":
    main()
