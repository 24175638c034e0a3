"""Convert a checkpoint to an ONNX graph of standard operators."""

from typing import Any

import torch
from torch.export import Dim

from sa_yolo.core.letterbox import MAX_STRIDE
from sa_yolo.inference.runtimes.exported import INPUT_NAME, list_output_names
from sa_yolo.models.checkpoint import Checkpoint
from sa_yolo.models.inference_wrapper import InferenceWrapper
from sa_yolo.system.offline import import_offline

OPSET = 18


def convert_to_onnx(checkpoint: Checkpoint, batch_size: int | None) -> Any:
    """Return the ONNX `ModelProto`. A `batch_size` of None is dynamic. With tight padding, so are height and width."""
    import_offline("onnxscript")
    size = checkpoint.metadata.image_size
    dynamic_dimensions: dict[int, Dim | str] = {} if batch_size else {0: "batch"}
    if checkpoint.metadata.padding == "tight":
        size = max(size, 4 * MAX_STRIDE)  # or the smallest pooled feature map would be specialized to size 1
        dynamic_dimensions |= {1: MAX_STRIDE * Dim("rows", min=2), 2: MAX_STRIDE * Dim("columns", min=2)}
    example = torch.zeros(batch_size or 2, size, size, 3, dtype=torch.uint8)  # a size of 1 would be specialized
    program = torch.onnx.export(
        InferenceWrapper(checkpoint.load_model()),
        (example,),
        input_names=[INPUT_NAME],
        output_names=list_output_names(checkpoint.metadata),
        dynamic_shapes=(dynamic_dimensions,) if dynamic_dimensions else None,
        opset_version=OPSET,
        verbose=False,
    )
    assert program is not None
    return remove_annotations(program.model_proto)


def remove_annotations(model: Any) -> Any:
    """Delete the properties of a `ModelProto`'s nodes and values, which hold stack traces with local file paths."""
    graph = model.graph
    for item in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        del item.metadata_props[:]
    return model
