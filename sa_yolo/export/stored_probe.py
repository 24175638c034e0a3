"""Store a reference output in an export, which `sa-yolo doctor` compares with the output on another machine."""

import json
from dataclasses import replace
from pathlib import Path

import onnx

from sa_yolo.core.metadata import METADATA_KEY, ModelMetadata
from sa_yolo.inference.runtimes import open_runtime, probe
from sa_yolo.system.offline import import_offline


def store_probe(path: Path) -> None:
    """Add a probe to the metadata of an .onnx or .xml file. No runtime may have the file open."""
    metadata_json = json.dumps(_add_probe_to_metadata(path).as_dict())
    if path.suffix == ".xml":
        openvino = import_offline("openvino")
        # Read from bytes, because OpenVINO would otherwise memory-map the file that is about to be overwritten.
        model = openvino.Core().read_model(path.read_bytes(), path.with_suffix(".bin").read_bytes())
        model.set_rt_info(metadata_json, METADATA_KEY)
        openvino.save_model(model, path, compress_to_fp16=False)
    else:
        model = onnx.load(path)
        properties = {entry.key: entry.value for entry in model.metadata_props}
        onnx.helper.set_model_props(model, properties | {METADATA_KEY: metadata_json})
        onnx.save(model, path)


def _add_probe_to_metadata(path: Path) -> ModelMetadata:
    runtime = open_runtime(path)
    return replace(runtime.metadata, export=runtime.metadata.export | {probe.PROBE_KEY: probe.record_probe(runtime)})
