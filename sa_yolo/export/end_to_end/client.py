"""Run an end-to-end export as another program does, to verify it."""

from pathlib import Path

import numpy as np
import onnx

from sa_yolo.core.instances import Instances
from sa_yolo.core.polygons import Rings, create_polygon_column, trace_polygons, transform_polygons
from sa_yolo.export.end_to_end.graph import IMAGE_NAME, THRESHOLDS_NAME
from sa_yolo.system.offline import import_offline
from sa_yolo.system.process import count_usable_cores


class EndToEndClient:
    """Runs the whole graph of the file at `path`. A `threshold` replaces that of every class."""

    def __init__(self, path: Path, threshold: float | None = None) -> None:
        model = onnx.load(path)
        if threshold is not None:
            stored = next(tensor for tensor in model.graph.initializer if tensor.name == THRESHOLDS_NAME)
            stored.raw_data = np.full(stored.dims, threshold, "<f4").tobytes()
        onnxruntime = import_offline("onnxruntime")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = count_usable_cores()
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def detect_objects(self, pixels: np.ndarray) -> Instances:
        """Return the detections in a uint8 (height, width, 3) RGB image, with any masks as polygons."""
        boxes, scores, labels, *masks = self._session.run(None, {IMAGE_NAME: pixels})
        polygons = create_polygon_column(map(_trace_mask, masks[0], boxes) if masks else ())
        return Instances(boxes, labels, scores, polygons=polygons)


def _trace_mask(mask: np.ndarray, box: np.ndarray) -> Rings | None:
    return transform_polygons(trace_polygons(mask - 127.5), (box[2:] - box[:2]) / len(mask), box[:2]) or None
