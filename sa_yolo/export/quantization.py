"""Post-training INT8 quantization, with each runtime's own tool.

Attention, the head's last layers and box decoding stay in floating point.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from sa_yolo.export.library_logs import report_only_progress, suppress_library_logs
from sa_yolo.inference.runtimes.exported import INPUT_NAME
from sa_yolo.system.offline import import_offline

_ONNX_OP_TYPES = {"Conv", "Sigmoid", "Mul", "Add", "Concat", "Split", "MaxPool", "Resize"}
_OPENVINO_OP_TYPES = {
    "Convolution",
    "GroupConvolution",
    "Add",
    "Concat",
    "Split",
    "VariadicSplit",
    "MaxPool",
    "Interpolate",
}


class _GraphNode(NamedTuple):
    name: str
    op_type: str
    sources: list[str]  # the nodes whose outputs it reads


def quantize_onnx(path: Path, batches: Sequence[np.ndarray]) -> None:
    """Quantize the file in place. SiLU is included, because ONNX Runtime gains nothing from convolutions alone."""
    with suppress_library_logs():
        quantization = import_offline("onnxruntime.quantization")
        graph = import_offline("onnx").load(path).graph
    producers = {value: node.name for node in graph.node for value in node.output}
    nodes = [
        _GraphNode(node.name, node.op_type, [producers.get(value, "") for value in node.input]) for node in graph.node
    ]
    op_types = {node.name: node.op_type for node in nodes}

    def is_attention(node: _GraphNode) -> bool:
        sources = {op_types.get(name, "constant") for name in node.sources}
        if node.op_type in ("Sigmoid", "Mul"):
            return "Conv" not in sources
        return node.op_type == "Add" and bool(sources & {"MatMul", "constant"})

    with _track_calibration(len(batches)) as create_feed:
        feeds = map(create_feed, batches)
        quantization.quantize_static(
            path,
            path,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=sorted(_ONNX_OP_TYPES),
            nodes_to_exclude=[*_find_output_nodes(nodes), *(node.name for node in nodes if is_attention(node))],
            per_channel=True,
            reduce_range=True,  # with 8-bit weights, accumulators saturate on CPUs without VNNI
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
        )


def quantize_openvino(model: Any, batches: Sequence[np.ndarray]) -> Any:
    """Return the model quantized by NNCF."""
    with suppress_library_logs():
        nncf = import_offline("nncf")
    nodes = []
    for node in model.get_ordered_ops():
        sources = [value.get_node().friendly_name for value in node.input_values()]
        nodes.append(_GraphNode(node.friendly_name, node.get_type_name(), sources))
    float_nodes = (node.name for node in nodes if node.op_type not in _OPENVINO_OP_TYPES | {"Constant"})
    # NNCF draws its own progress bars on standard output.
    with _track_calibration(len(batches)) as create_feed, redirect_stdout(StringIO()):
        return nncf.quantize(
            model,
            nncf.Dataset(batches, create_feed),
            preset=nncf.QuantizationPreset.MIXED,  # SiLU's range is asymmetric
            subset_size=len(batches),
            ignored_scope=nncf.IgnoredScope(names=[*_find_output_nodes(nodes), *float_nodes], validate=False),
        )


@contextmanager
def _track_calibration(batch_count: int) -> Iterator[Callable[[np.ndarray], dict[str, np.ndarray]]]:
    """Yield a function that converts a batch to the model's input feed, and counts it as one step of progress."""
    with report_only_progress("Calibrating INT8 ranges", batch_count) as advance_progress:

        def create_feed(batch: np.ndarray) -> dict[str, np.ndarray]:
            advance_progress()
            return {INPUT_NAME: batch}

        yield create_feed


def _find_output_nodes(nodes: list[_GraphNode]) -> list[str]:
    """Return the nodes that feed no convolution: the head's last layers and box decoding.

    `nodes` must be in topological order.
    """
    upstream_names: set[str] = set()
    for node in reversed(nodes):
        if node.name in upstream_names or node.op_type in ("Conv", "Convolution", "GroupConvolution"):
            upstream_names.update(node.sources)
    return [node.name for node in nodes if node.name not in upstream_names]
