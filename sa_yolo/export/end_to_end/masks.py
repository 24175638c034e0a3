"""Mask decoding in ONNX operators. Each mask is a small image that covers its box, as in Mask R-CNN."""

from collections.abc import Sequence
from typing import NamedTuple

from onnx import TensorProto
from onnx_ir import Value
from onnxscript import OpBuilder

from sa_yolo.export.end_to_end.postprocessing import GraphDetections
from sa_yolo.export.end_to_end.preprocessing import GraphLetterbox
from sa_yolo.models.heads.masks import PROTOTYPE_COUNT

MASK_SIDE = 128


class GraphPrototypes(NamedTuple):
    """The prototypes of one pass."""

    values: Value  # (height, width, prototypes), over the whole input, and not mirrored
    letterbox: GraphLetterbox


def decode_masks(
    op: OpBuilder, detections: GraphDetections, passes: Sequence[GraphPrototypes], has_mask: list[bool]
) -> Value:
    """Return uint8 (n, MASK_SIDE, MASK_SIDE) probabilities times 255, or zeros for a class that `has_mask` excludes."""
    columns = [1, 1, 1, 1] + [PROTOTYPE_COUNT] * len(passes)
    left, top, right, bottom, *coefficients = op.Split(detections.rows, columns, axis=1, _outputs=len(columns))
    terms = []
    for (prototypes, letterbox), pass_coefficients in zip(passes, coefficients, strict=True):
        logits = op.Transpose(op.MatMul(prototypes, op.Transpose(pass_coefficients)), perm=[2, 0, 1])
        row_weights = _create_interpolation_matrices(op, top, bottom, prototypes, letterbox, axis=0)
        column_weights = _create_interpolation_matrices(op, left, right, prototypes, letterbox, axis=1)
        terms.append(op.MatMul(op.MatMul(row_weights, logits), op.Transpose(column_weights, perm=[0, 2, 1])))
    scales = op.Gather(op.Constant(value_floats=[255.0 * flag for flag in has_mask]), detections.labels)
    return op.Cast(op.Round(op.Sigmoid(op.Sum(*terms)) * op.Unsqueeze(scales, [1, 2])), to=TensorProto.UINT8)


def _create_interpolation_matrices(
    op: OpBuilder, starts: Value, ends: Value, prototypes: Value, letterbox: GraphLetterbox, axis: int
) -> Value:
    """Return the (n, MASK_SIDE, cells) linear weights that sample `axis` from `starts` to `ends`, both (n, 1)."""
    original_side, scaled_side, input_side, offset, cell_count = (
        op.Cast(op.Gather(size, axis), to=TensorProto.FLOAT) for size in (*letterbox[1:], op.Shape(prototypes))
    )
    positions = starts + (ends - starts) * [(index + 0.5) / MASK_SIDE for index in range(MASK_SIDE)]
    indices = (positions * (scaled_side / original_side) + offset) * (cell_count / input_side) - 0.5
    indices = op.Unsqueeze(op.Min(op.Relu(indices), cell_count - 1), [2])
    return op.Relu(1 - op.Abs(indices - op.Range(0.0, cell_count, 1.0)))
