"""Wrap an exported network in the steps of `Predictor`, from an image of any size to the boxes of `predict`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import onnx
import onnx_ir as ir
from onnxscript import GraphBuilder, OpBuilder

from sa_yolo.core.boxes import DUPLICATE_IOU, MAX_DETECTIONS, NMS_IOU
from sa_yolo.core.metadata import ModelMetadata, to_threshold_array
from sa_yolo.export.end_to_end import postprocessing, preprocessing
from sa_yolo.export.end_to_end.masks import MASK_SIDE, GraphPrototypes, decode_masks
from sa_yolo.export.end_to_end.postprocessing import GraphDetections
from sa_yolo.export.onnx_file import remove_annotations
from sa_yolo.inference import tta
from sa_yolo.inference.predictor import MIN_FUSION_SCORE
from sa_yolo.inference.runtimes.exported import EMBEDDED_OUTPUT_PREFIX
from sa_yolo.models.heads.masks import PROTOTYPE_COUNT

IMAGE_NAME = "image"
THRESHOLDS_NAME = "thresholds"  # a (classes,) initializer

_COUNT = "detections"
_OUTPUT_TYPES: dict[str, tuple[ir.DataType, list[str | int]]] = {
    "boxes": (ir.DataType.FLOAT, [_COUNT, 4]),
    "scores": (ir.DataType.FLOAT, [_COUNT]),
    "labels": (ir.DataType.INT64, [_COUNT]),
    "masks": (ir.DataType.UINT8, [_COUNT, MASK_SIDE, MASK_SIDE]),
}


def wrap_network(network: onnx.ModelProto, metadata: ModelMetadata) -> onnx.ModelProto:
    """Return the end-to-end model for a plain export with a batch size of 1, in float32 or INT8.

    The network keeps its input's name and its outputs get `EMBEDDED_OUTPUT_PREFIX`, so that it can be extracted again.
    """
    model = ir.from_proto(network)
    graph = model.graph
    embedded = _EmbeddedNetwork(graph)
    builder = GraphBuilder(graph)
    image = builder.input(IMAGE_NAME, ir.DataType.UINT8, ["height", "width", 3])
    threshold_array = to_threshold_array(metadata.class_thresholds).astype(np.float32)
    thresholds = builder.initializer(ir.tensor(threshold_array), THRESHOLDS_NAME)
    with _enable_arithmetic(builder.op):
        outputs = _detect_objects(builder.op, image, thresholds, embedded, metadata)

    # Inferred names of dynamic dimensions are not unique, and a runtime assumes that equal names mean equal sizes.
    for node in set(graph) - set(embedded.nodes):
        for value in node.outputs:
            if value is not embedded.input:
                value.shape = value.type = None
    for value, (name, (dtype, shape)) in zip(outputs, _OUTPUT_TYPES.items(), strict=False):
        value.type, value.shape = ir.TensorType(dtype), ir.Shape(shape)
        builder.add_output(value, name)
    graph.sort()
    return remove_annotations(ir.to_proto(model))


class _EmbeddedNetwork:
    """The nodes that `graph` has at first, which stop being its input and outputs."""

    def __init__(self, graph: ir.Graph) -> None:
        self.nodes = list(graph)
        self.input = graph.inputs.pop()
        self._graph = graph
        self._outputs = list(graph.outputs)
        graph.outputs.clear()
        for value in self._outputs:
            value.name = f"{EMBEDDED_OUTPUT_PREFIX}{value.name}"

    def connect_input(self, frames: ir.Value) -> list[ir.Value]:
        """Feed `frames` to the network, and return its outputs."""
        frames.name, frames.type, frames.shape = self.input.name, self.input.type, self.input.shape
        self.input.replace_all_uses_with(frames)
        self.input = frames
        return self._outputs

    def add_copy(self, frames: ir.Value, prefix: str) -> list[ir.Value]:
        """Feed `frames` to a copy of the network that shares its weights, and return that copy's outputs."""
        copies = {self.input: frames}
        for node in self.nodes:
            outputs = [ir.Value(name=f"{prefix}{value.name}", type=value.type) for value in node.outputs]
            inputs = [value and copies.get(value, value) for value in node.inputs]
            attributes = list(node.attributes.values())
            self._graph.append(
                ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, name=f"{prefix}{node.name}")
            )
            copies.update(zip(node.outputs, outputs, strict=True))
        return [copies[value] for value in self._outputs]


@contextmanager
def _enable_arithmetic(op: OpBuilder) -> Iterator[None]:
    """Make Python's arithmetic operators on an `ir.Value` add nodes. Between integers, `/` truncates."""
    previous_handler = ir.set_value_magic_handler(op)
    try:
        yield
    finally:
        ir.set_value_magic_handler(previous_handler)


def _detect_objects(
    op: OpBuilder, image: ir.Value, thresholds: ir.Value, network: _EmbeddedNetwork, metadata: ModelMetadata
) -> list[ir.Value]:
    """Return the graph's outputs, in the order of `_OUTPUT_TYPES`."""
    class_count = len(metadata.class_names)
    original_size = op.Shape(image, end=2)
    letterbox = preprocessing.create_letterbox(op, original_size, metadata.image_size, metadata.padding)
    scaled = preprocessing.resize_image(op, image, letterbox)
    passes = [(letterbox, network.connect_input(preprocessing.pad_image(op, scaled, letterbox)))]
    if metadata.second_look:
        tta_size = tta.upscale_letterbox(metadata.create_letterbox(1, 1)).size
        upscaled = preprocessing.create_letterbox(op, original_size, tta_size, metadata.padding)
        pixels = preprocessing.resize_linear(op, scaled, letterbox.scaled_size, upscaled.scaled_size)
        mirrored = preprocessing.reverse_axis(op, preprocessing.pad_image(op, pixels, upscaled), 2)
        passes.append((upscaled, network.add_copy(mirrored, "tta/")))

    candidates, prototypes = [], []
    for index, (letterbox, outputs) in enumerate(passes):
        boxes, scores, *mask_outputs = (op.Squeeze(output, [0]) for output in outputs)
        rows = postprocessing.map_to_original(op, boxes, letterbox, is_mirrored=index > 0)
        if mask_outputs:
            # Each pass has its own columns, so blending two detections' rows also blends their mask logits.
            coefficients, values = mask_outputs
            pads = [0, index * PROTOTYPE_COUNT, 0, (len(passes) - 1 - index) * PROTOTYPE_COUNT]
            rows = op.Concat(rows, op.Pad(coefficients, pads), axis=1)
            prototypes.append(
                GraphPrototypes(preprocessing.reverse_axis(op, values, 1) if index else values, letterbox)
            )
        candidates.append((rows, scores))

    detections = _select_confident(op, candidates, thresholds, class_count)
    detections = postprocessing.apply_nms(op, detections, class_count, DUPLICATE_IOU, MAX_DETECTIONS)
    results = [postprocessing.get_boxes(op, detections.rows), detections.scores, detections.labels]
    if prototypes:
        has_mask = [name not in metadata.box_only_classes for name in metadata.class_names]
        results.append(decode_masks(op, detections, prototypes, has_mask))
    return [postprocessing.remove_sentinel(op, result) for result in results]


def _select_confident(
    op: OpBuilder, candidates: Sequence[tuple[ir.Value, ir.Value]], thresholds: ir.Value, class_count: int
) -> GraphDetections:
    """Apply the thresholds and NMS to the rows and scores of one pass, or to the fusion of two."""
    if len(candidates) == 1:
        return postprocessing.select_detections(op, *candidates[0], thresholds, MAX_DETECTIONS)
    low_thresholds = op.Min(thresholds, MIN_FUSION_SCORE)
    first, second = (
        postprocessing.select_detections(op, rows, scores, low_thresholds, 2 * MAX_DETECTIONS)
        for rows, scores in candidates
    )
    fused = postprocessing.fuse_detections(op, first, second)
    return postprocessing.filter_by_confidence(
        op, postprocessing.apply_nms(op, fused, class_count, NMS_IOU, MAX_DETECTIONS), thresholds
    )
