"""`select_detections`, `fuse_detections` and NMS in ONNX operators.

Every set of detections ends with a sentinel row, whose score is negative, so that no tensor is empty until the outputs.
"""

from typing import NamedTuple

from onnx import TensorProto
from onnx_ir import Value
from onnxscript import OpBuilder

from sa_yolo.core.boxes import NMS_IOU
from sa_yolo.export.end_to_end.preprocessing import GraphLetterbox, reverse_axis
from sa_yolo.inference import tta

_INVALID_SCORE = -4.0  # its mean with any score is below _MIN_VALID_SCORE
_MIN_VALID_SCORE = -1.0


class GraphDetections(NamedTuple):
    """Detections by descending score."""

    rows: Value  # (n, 4 + m): the xyxy box in the original image's pixels, then the mask coefficients of all passes
    scores: Value
    labels: Value


def get_boxes(op: OpBuilder, rows: Value) -> Value:
    return op.Slice(rows, [0], [4], [1])


def map_to_original(op: OpBuilder, boxes: Value, letterbox: GraphLetterbox, is_mirrored: bool) -> Value:
    """Map (n, 4) xyxy boxes from the input to the original image, and clip them to it."""
    original_size, scaled_size, input_size, offset = (
        op.Cast(op.Tile(reverse_axis(op, size, 0), [2]), to=TensorProto.FLOAT) for size in letterbox[1:]
    )
    if is_mirrored:
        boxes = op.Gather(boxes, [2, 1, 0, 3], axis=1) * [-1.0, 1.0, -1.0, 1.0] + input_size * [1.0, 0.0, 1.0, 0.0]
    return op.Min(op.Relu((boxes - offset) / (scaled_size / original_size)), original_size)


def select_detections(op: OpBuilder, rows: Value, scores: Value, thresholds: Value, max_count: int) -> GraphDetections:
    """Apply the (classes,) `thresholds` and NMS to one image's candidates. `scores` is (anchor points, classes)."""
    is_candidate = op.And(op.GreaterOrEqual(scores, thresholds), op.Greater(_compute_areas(op, get_boxes(op, rows)), 0))
    return _suppress_by_class(op, rows, op.Where(is_candidate, scores, _INVALID_SCORE), NMS_IOU, max_count)


def filter_by_confidence(op: OpBuilder, detections: GraphDetections, thresholds: Value) -> GraphDetections:
    is_confident = op.GreaterOrEqual(detections.scores, op.Gather(thresholds, detections.labels))
    return detections._replace(scores=op.Where(is_confident, detections.scores, _INVALID_SCORE))


def apply_nms(
    op: OpBuilder, detections: GraphDetections, class_count: int, iou_threshold: float, max_count: int
) -> GraphDetections:
    is_class = op.Equal(op.Unsqueeze(detections.labels, [1]), list(range(class_count)))
    scores = op.Where(is_class, op.Unsqueeze(detections.scores, [1]), _INVALID_SCORE)
    return _suppress_by_class(op, detections.rows, scores, iou_threshold, max_count)


def _suppress_by_class(
    op: OpBuilder, rows: Value, scores: Value, iou_threshold: float, max_count: int
) -> GraphDetections:
    """Apply NMS to each column of `scores` (n, classes), and keep the best `max_count` detections of all."""
    scores = op.Unsqueeze(op.Transpose(scores), [0])
    boxes = op.Unsqueeze(get_boxes(op, rows), [0])
    selected = op.NonMaxSuppression(boxes, scores, [max_count], [iou_threshold], [_MIN_VALID_SCORE])
    count = op.Min(op.Shape(selected, end=1), max_count)
    selected = op.Pad(selected, [0, 0, 1, 0])  # rows of batch index, label and row index
    is_selected = op.Less(op.Range(0, op.Gather(op.Shape(selected), 0), 1), op.Shape(selected, end=1) - 1)
    selected_scores = op.Where(is_selected, op.GatherND(scores, selected), _INVALID_SCORE)
    top_scores, order = op.TopK(selected_scores, count + 1, _outputs=2)
    is_kept = op.Less(op.Range(0, op.Squeeze(count + 1), 1), count)
    labels, indices = (op.Gather(op.Gather(selected, column, axis=1), order) for column in (1, 2))
    return GraphDetections(op.Gather(rows, indices), op.Where(is_kept, top_scores, _INVALID_SCORE), labels)


def remove_sentinel(op: OpBuilder, tensor: Value) -> Value:
    return op.Slice(tensor, [0], [-1], [0])


def fuse_detections(op: OpBuilder, first: GraphDetections, second: GraphDetections) -> GraphDetections:
    """Blend each detection of both TTA passes with its best match in the other pass. The result is not sorted."""
    iou = _compute_pairwise_iou(op, get_boxes(op, first.rows), get_boxes(op, second.rows))
    is_match = op.And(op.Greater(iou, tta.MATCH_IOU), op.Equal(op.Unsqueeze(first.labels, [1]), second.labels))
    parts = (
        _blend_with_matches(op, first, second, is_match, tta.FIRST_PASS_WEIGHT),
        _blend_with_matches(op, second, first, op.Transpose(is_match), 1 / tta.FIRST_PASS_WEIGHT),
    )
    return GraphDetections(*(op.Concat(*columns, axis=0) for columns in zip(*parts, strict=True)))


def _blend_with_matches(
    op: OpBuilder, detections: GraphDetections, others: GraphDetections, is_match: Value, weight: float
) -> GraphDetections:
    candidate_scores = op.Where(is_match, op.Relu(others.scores), 0.0)
    match_scores = op.ReduceMax(candidate_scores, [1], keepdims=0)
    match_rows = op.Gather(others.rows, op.ArgMax(candidate_scores, axis=1, keepdims=0))
    blend_weights = match_scores / op.Max(op.Relu(detections.scores) * weight + match_scores, 1e-12)
    rows = detections.rows + op.Unsqueeze(blend_weights, [1]) * (match_rows - detections.rows)
    return GraphDetections(rows, (detections.scores + match_scores) / 2, detections.labels)


def _compute_pairwise_iou(op: OpBuilder, first: Value, second: Value) -> Value:
    first = op.Unsqueeze(first, [1])
    (first_starts, first_ends), (second_starts, second_ends) = _split_corners(op, first), _split_corners(op, second)
    sides = op.Relu(op.Min(first_ends, second_ends) - op.Max(first_starts, second_starts))
    intersection = op.ReduceProd(sides, [-1])
    union = _compute_areas(op, first) + _compute_areas(op, second) - intersection
    return op.Squeeze(intersection / op.Max(union, 1e-12), [-1])


def _compute_areas(op: OpBuilder, boxes: Value) -> Value:
    """Return the (..., 1) areas of (..., 4) boxes."""
    starts, ends = _split_corners(op, boxes)
    return op.ReduceProd(ends - starts, [-1])


def _split_corners(op: OpBuilder, boxes: Value) -> list[Value]:
    return op.Split(boxes, [2, 2], axis=-1, _outputs=2)
