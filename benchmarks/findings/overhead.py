"""The CPU time that association adds to `predict`, on look-alike images."""

import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import cv2
import numpy as np
from PIL import Image

from benchmarks.findings.scenarios import perturb_image
from benchmarks.harness.report import BenchmarkReport, Row, build_argument_parser
from sa_yolo.inference.sources import list_inputs
from sa_yolo.inspection.registration.association import Associator
from sa_yolo.io.images import decode_image
from sa_yolo.predict.job import PredictionJob
from sa_yolo.predict.scene_recorder import SceneRecorder
from sa_yolo.predict.settings import PredictionSettings
from sa_yolo.system.threads import limit_threads

IMAGE_COUNTS = {"full": [300, 3000], "quick": [300], "tiny": [4]}
SCENE_COUNT = 30
# The camera's maximum rotation in degrees, and its maximum zoom.
CAMERA_MOTIONS = {"fixed": (0, 1), "moving": (15, 1.4)}


def write_look_alikes(directory: Path, sources: list[str], image_count: int, camera: str) -> None:
    """Write exposures of `sources` in turn, each with its own lighting, noise and camera motion."""
    random = np.random.default_rng(0)
    max_angle, max_zoom = CAMERA_MOTIONS[camera]
    scenes = [decode_image(source) for source in sources]
    directory.mkdir()
    for index in range(image_count):
        pixels = scenes[index % len(scenes)]
        size = pixels.shape[1::-1]
        warp = cv2.getRotationMatrix2D(
            random.uniform(0, size).tolist(), random.uniform(-max_angle, max_angle), random.uniform(1, max_zoom)
        )
        pixels, _ = perturb_image(cv2.warpAffine(pixels, warp, size), np.zeros(4), 3, random)
        Image.fromarray(pixels).save(directory / f"{index:05}.jpg", quality=90)


def time_prediction(model: Path, images: Path, out: Path, findings: bool) -> Row:
    """Return the CPU seconds of `predict` after it has loaded the model, and those of its association."""
    durations = []

    def wrap_with_timer(function: Callable[..., Any], clock: Callable[[], float]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started = clock()
            result = function(*arguments)
            durations.append(clock() - started)
            return result

        return call

    job = PredictionJob(model, [str(images)], PredictionSettings(out=out, findings=findings))
    with ExitStack() as stack:
        for owner, name, clock in (
            (SceneRecorder, "add_prediction", time.thread_time),
            (SceneRecorder, "_record_scene", time.thread_time),
            (Associator, "group_observations", time.process_time),
        ):
            stack.enter_context(patch.object(owner, name, wrap_with_timer(getattr(owner, name), clock)))
        started = time.process_time()
        job.execute()
    row = {"cpu_s": time.process_time() - started, "association_cpu_s": sum(durations)}
    return row | {"boxes": job.summary.box_counts.total(), "findings": len(job.worklist.findings) if findings else None}


def main(arguments: list[str] | None = None) -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("model", type=Path, help="a checkpoint or an export")
    parser.add_argument("images", help=f"a directory, whose first {SCENE_COUNT} images are the scenes")
    parser.add_argument("--image-counts", type=int, nargs="+")
    parser.add_argument("--cameras", choices=CAMERA_MOTIONS, nargs="+", default=list(CAMERA_MOTIONS))
    options = parser.parse_args(arguments)
    report = BenchmarkReport("association", options)
    sources = [item.path for item in list_inputs([options.images]).inputs[:SCENE_COUNT]]
    rows: list[Row] = []
    for image_count in options.image_counts or IMAGE_COUNTS[options.effort]:
        for camera in options.cameras:
            with tempfile.TemporaryDirectory() as name, limit_threads(1):
                images = Path(name, "images")
                write_look_alikes(images, sources, image_count, camera)
                baseline = time_prediction(options.model, images, Path(name, "baseline"), findings=False)["cpu_s"]
                row = time_prediction(options.model, images, Path(name, "findings"), findings=True)
            row |= {"no_findings_cpu_s": baseline, "overhead": row["association_cpu_s"] / baseline}
            rows.append({"camera": camera, "images": image_count} | row)
            report.save(rows, {})
    report.finish(rows, {"Association's CPU time relative to predict --no-findings": rows})


if __name__ == "__main__":
    main()
