"""Run a checkpoint or an export over labelled images, with the preprocessing of training and testing."""

from collections.abc import Sequence
from typing import NamedTuple

from sa_yolo.core.boxes import MAX_DETECTIONS
from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.data.image_cache import ImageCache
from sa_yolo.evaluation.metrics import MIN_EVALUATION_SCORE
from sa_yolo.inference.predictor import Predictor, PreparedImage
from sa_yolo.inference.runtimes import Runtime


class TimedDetections(NamedTuple):
    """Each image's detections, and the throughput in images per second."""

    detections: list[Instances]
    fps: float


def detect_images(
    runtime: Runtime,
    images: Sequence[LabelledImage],
    min_score: float = MIN_EVALUATION_SCORE,
    max_detections: int = MAX_DETECTIONS,
    description: str = "Running inference",
) -> TimedDetections:
    """Detect objects in `images` down to `min_score`. `description` labels the progress report."""
    metadata = runtime.metadata
    cache = ImageCache(metadata.image_size)
    predictor = Predictor.from_metadata(
        runtime.engine, metadata, runtime.batch_size, min_score, max_detections=max_detections
    )
    letterboxes = [metadata.create_letterbox(image.width, image.height) for image in images]

    def load_input(index: int) -> PreparedImage:
        if metadata.tile_size:
            return predictor.prepare_file(letterboxes[index], images[index].path)
        return predictor.prepare_array(letterboxes[index], cache.load_image(images[index]))

    return TimedDetections(*predictor.detect_with_timing(letterboxes, load_input, description))
