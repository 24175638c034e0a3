"""`Letterbox` in ONNX operators. Sizes are int64 (2,) tensors of height and width."""

from typing import NamedTuple

from onnx import TensorProto
from onnx_ir import Value
from onnxscript import OpBuilder

from sa_yolo.core.letterbox import MAX_STRIDE, MIN_INPUT_SIDE, PADDING_VALUE, Padding

_HALVING_FACTORS = [2**exponent for exponent in range(16)]
_MAX_JPEG_REDUCTION = 8
_LINEAR_WEIGHT_SCALE = 2048  # of OpenCV's fixed-point interpolation


class GraphLetterbox(NamedTuple):
    """The sizes of a `Letterbox`, which the graph computes from the image's shape."""

    size: int  # the long side after scaling
    original_size: Value
    scaled_size: Value
    input_size: Value
    offset: Value  # top and left


def create_letterbox(op: OpBuilder, original_size: Value, size: int, padding: Padding) -> GraphLetterbox:
    # In float64, because a side that scales to a half pixel must round as it does in Python.
    sides = op.Cast(original_size, to=TensorProto.DOUBLE)
    scaled_size = op.Max(op.Cast(op.Round(sides * (size / op.ReduceMax(sides))), to=TensorProto.INT64), 1)
    min_side = size if padding == "square" else MIN_INPUT_SIDE
    input_size = op.Max((scaled_size + (MAX_STRIDE - 1)) / MAX_STRIDE * MAX_STRIDE, min_side)
    return GraphLetterbox(size, original_size, scaled_size, input_size, (input_size - scaled_size) / 2)


def resize_image(op: OpBuilder, image: Value, letterbox: GraphLetterbox) -> Value:
    """Apply the steps of `Letterbox.list_resize_steps`. A step that an image does not need keeps its size."""
    source_size, target_size = letterbox.original_size, letterbox.scaled_size
    factors = op.Unsqueeze(op.Constant(value_ints=_HALVING_FACTORS), [1])
    can_halve = op.And(op.Equal(op.Mod(source_size, factors), 0), op.GreaterOrEqual(source_size, factors * target_size))
    factor = op.ReduceMax(op.ReduceMin(op.Where(can_halve, factors, 1), [1]), keepdims=0)
    halved_size = source_size / factor
    long_side = op.ReduceMax(halved_size, keepdims=0)
    is_large = op.GreaterOrEqual(long_side, 2 * letterbox.size)
    needs_doubling = op.And(op.Greater(long_side, letterbox.size), op.Not(is_large))

    # `predict` gets the first halvings from the JPEG decoder, in one step. Rounding each would brighten the image.
    reduced_size = op.Where(is_large, target_size, halved_size)
    decoded_size = op.Where(is_large, target_size, source_size / op.Min(factor, _MAX_JPEG_REDUCTION))
    cell_counts, cell_side = op.Where(is_large, halved_size, source_size), op.Where(is_large, factor, 1)
    image = _resize_by_area(op, image, cell_counts, decoded_size, cell_side)
    image = op.Round(image + op.Where(op.Equal(factor, 2), 0.001, 0.0))  # as OpenCV, round a single halving's ties up
    image = op.Floor(_resize_by_area(op, image, decoded_size, reduced_size, 1) + 0.5)
    interpolated_size = op.Where(needs_doubling, target_size * 2, target_size)
    image = resize_linear(op, image, reduced_size, interpolated_size)
    return op.Cast(op.Floor(_resize_by_area(op, image, interpolated_size, target_size, 1) + 0.5), to=TensorProto.UINT8)


def _resize_by_area(op: OpBuilder, image: Value, cell_counts: Value, target_size: Value, factor: Value | int) -> Value:
    """Apply INTER_AREA to the means of cells of `factor` by `factor` pixels. The result is float32, not rounded."""
    for axis in (0, 1):
        cell_count, length = op.Gather(cell_counts, axis), op.Gather(target_size, axis)
        # In units of 1 / length cells, in which all bounds are integers.
        starts = op.Unsqueeze(op.Range(0, length, 1) * cell_count, [1])
        tap_count = (cell_count / length + op.Min(op.Mod(cell_count, length), 1) * 2) * factor
        indices = starts / length * factor + op.Range(0, tap_count, 1)
        cell_starts = indices / factor * length
        overlaps = op.Max(op.Min(cell_starts + length, starts + cell_count) - op.Max(cell_starts, starts), 0)
        weights = op.Cast(overlaps, to=TensorProto.FLOAT) / op.Cast(cell_count * factor, to=TensorProto.FLOAT)
        taps = op.Cast(op.Gather(image, op.Min(indices, cell_count * factor - 1)), to=TensorProto.FLOAT)
        rows = op.MatMul(op.Unsqueeze(weights, [1]), op.Reshape(taps, [0, 0, -1]))
        image = op.Transpose(op.Reshape(rows, [0, -1, 3]), perm=[1, 0, 2])
    return image


def resize_linear(op: OpBuilder, image: Value, source_size: Value, target_size: Value) -> Value:
    """Apply INTER_LINEAR to (height, width, 3) 8-bit values, in OpenCV's fixed-point arithmetic."""
    pixels = op.Cast(image, to=TensorProto.INT32)
    left, right = _weigh_neighbors(op, pixels, source_size, target_size, axis=1)
    upper, lower = _weigh_neighbors(op, (left + right) / 16, source_size, target_size, axis=0)
    return op.Cast((upper / 2**16 + lower / 2**16 + 2) / 4, to=TensorProto.UINT8)


def _weigh_neighbors(op: OpBuilder, pixels: Value, source_size: Value, target_size: Value, axis: int) -> list[Value]:
    """Return the two terms of a linear interpolation along `axis`, times `_LINEAR_WEIGHT_SCALE`."""
    source_length, length = op.Gather(source_size, axis), op.Gather(target_size, axis)
    scale = op.Cast(source_length, to=TensorProto.DOUBLE) / op.Cast(length, to=TensorProto.DOUBLE)
    centers = op.Cast(op.Range(0, length, 1), to=TensorProto.DOUBLE) + 0.5
    positions = op.Cast(centers * scale - 0.5, to=TensorProto.FLOAT)
    fractions = positions - op.Floor(positions)
    first_indices = op.Cast(op.Floor(positions), to=TensorProto.INT64)
    terms = []
    for indices, weights in ((first_indices, 1 - fractions), (first_indices + 1, fractions)):
        neighbors = op.Gather(pixels, op.Min(op.Max(indices, 0), source_length - 1), axis=axis)
        weights = op.Cast(op.Round(weights * _LINEAR_WEIGHT_SCALE), to=TensorProto.INT32)
        terms.append(neighbors * op.Unsqueeze(weights, [1] if axis else [1, 2]))
    return terms


def pad_image(op: OpBuilder, image: Value, letterbox: GraphLetterbox) -> Value:
    """Center the scaled image in the network's input, as a batch of one."""
    trailing = letterbox.input_size - letterbox.scaled_size - letterbox.offset
    pads = op.Concat([0], letterbox.offset, [0, 0], trailing, [0], axis=0)
    return op.Pad(op.Unsqueeze(image, [0]), pads, PADDING_VALUE)


def reverse_axis(op: OpBuilder, tensor: Value, axis: int) -> Value:
    return op.Slice(tensor, [-1], [-(2**31)], [axis], [-1])
