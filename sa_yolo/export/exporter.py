"""Write an export, verify it against its checkpoint, and keep it only if it passes."""

import errno
import json
import logging
import os
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from sa_yolo.core.errors import UserError
from sa_yolo.core.metadata import METADATA_KEY
from sa_yolo.data.curation.preparation import prepare_dataset, record_calibration_images
from sa_yolo.data.curation.provenance import ProvenanceRecord, merge_provenance
from sa_yolo.data.detection_dataset import DetectionDataset
from sa_yolo.data.image_cache import ImageCache
from sa_yolo.export import verification
from sa_yolo.export.calibration import load_calibration_batches, sample_calibration_images
from sa_yolo.export.end_to_end.graph import wrap_network
from sa_yolo.export.library_logs import suppress_library_logs
from sa_yolo.export.onnx_file import convert_to_onnx
from sa_yolo.export.quantization import quantize_onnx, quantize_openvino
from sa_yolo.export.stored_probe import store_probe
from sa_yolo.inference.runtimes import EXPORT_FORMATS, get_export_format
from sa_yolo.io.files import write_json
from sa_yolo.io.tables import format_text_table
from sa_yolo.models.checkpoint import Checkpoint
from sa_yolo.models.inference_wrapper import compute_model_statistics
from sa_yolo.system.offline import import_offline

CalibrationBatches = list[np.ndarray] | None  # input batches for INT8, or None for float32

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Export:
    """An exported model, and the result of verifying it against its checkpoint.

    Args:
        path: The file to pass to `sa_yolo.load` or `sa-yolo predict`.
        report_path: The JSON file that holds `report`.
        report: The fraction of detections that agree and, with a labelled dataset, the mAP of both models.
    """

    path: Path
    report_path: Path
    report: dict[str, Any] = field(repr=False)

    @property
    def failures(self) -> list[str]:
        return self.report["failures"]

    @property
    def summary(self) -> str:
        report = self.report
        lines = [f"{report['runtime']}: {report['agreement']:.1%} of detections agree on {report['checked_on']}."]
        if "mask_iou" in report:
            lines.append(f"Their masks have an IoU of {report['mask_iou']:.3f}.")
        if report.get("mask_map50", {}).get("checkpoint") is not None:  # val may have only boxes
            lines.append("Mask mAP50: {checkpoint:.3f} before, {export:.3f} after.".format(**report["mask_map50"]))
        if "end_to_end" in report:
            lines.append(f"The end-to-end graph gives {report['end_to_end']['agreement']:.1%} of `predict`'s boxes.")
        if "per_class" in report:
            rows = [("", "mAP50 before", "after", "mAP50-95 before", "after")]
            for name, row in [("all", report), *report["per_class"].items()]:
                scores = [*row["map50"].values(), *row["map50_95"].values()]
                rows.append((name, *("-" if score is None else f"{score:.3f}" for score in scores)))  # type: ignore[arg-type]
            low, high = (100 * loss for loss in report["map50_loss_interval"])
            lines += [
                format_text_table(rows),
                f"Points of mAP50 lost: between {low:.2f} and {high:.2f} (90% interval).",
            ]
        return "\n".join(lines)

    def __str__(self) -> str:
        return f"{self.summary}\nWrote {self.path}, and the report {self.report_path.name} beside it."


def export_checkpoint(
    checkpoint: Checkpoint,
    target: Path,
    batch_size: int | None,
    int8: bool,
    dataset: DetectionDataset | None,
    max_loss: float | None,
    end_to_end: bool = False,
) -> Export:
    """Export and verify a checkpoint, logging each stage at INFO.

    Args:
        checkpoint: The model.
        target: The output file. Its suffix selects the format.
        batch_size: The static batch size, or None for a dynamic one.
        int8: Whether to quantize, calibrating on the train split of `dataset`.
        dataset: Its val split is used for verification. If None, synthetic scenes are used.
        max_loss: The maximum drop in mAP50, as a fraction. None selects the default for the precision.
        end_to_end: Whether the graph includes preprocessing and postprocessing. It requires ONNX and a batch of 1.

    Returns:
        The export. If it has `failures`, only the report has been written.
    """
    if checkpoint.metadata.lacks_single_pass_thresholds and not end_to_end:
        _logger.warning(
            f"{checkpoint.path} has thresholds only for TTA, so the export's `single_pass_alarms` is empty. For a "
            "program other than sa_yolo, export with --end-to-end, or run `sa-yolo calibrate` first."
        )
    if dataset is not None:
        _logger.info("Preparing the dataset.")
        dataset = _prepare_dataset(checkpoint, dataset)
    calibration = load_calibration_batches(dataset, checkpoint.metadata, batch_size or 1) if int8 else None
    if dataset is not None and int8:
        checkpoint = _record_calibration_provenance(checkpoint, dataset)
    tolerance = verification.TOLERANCES[_get_precision(calibration)]
    if max_loss is not None:
        tolerance = tolerance._replace(map50=max_loss)

    with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as staging_directory:
        staged_path = Path(staging_directory) / target.name
        write_model(checkpoint, staged_path, batch_size, calibration, end_to_end)
        _logger.info("Verifying the export against the checkpoint.")
        store_probe(staged_path)
        report = verification.verify_export(checkpoint, staged_path, dataset, tolerance)
        if not report["failures"]:
            for file in Path(staging_directory).iterdir():
                file.replace(target.with_name(file.name))
    result = Export(target, target.with_name(f"{target.name}.report.json"), report)
    write_json(result.report_path, report, indent=2)
    return result


def write_model(
    checkpoint: Checkpoint,
    path: Path,
    batch_size: int | None,
    calibration: CalibrationBatches,
    end_to_end: bool = False,
) -> None:
    """Write the export's files, without verification."""
    _logger.info("Tracing the model and converting it to ONNX.")
    metadata = checkpoint.metadata
    export_info: dict[str, Any] = {"batch": batch_size, "numbers": _get_precision(calibration)}
    if end_to_end:
        export_info["end_to_end"] = True
    export_info |= compute_model_statistics(checkpoint.spec, len(metadata.class_names), metadata.image_size)
    provenance = merge_provenance([ProvenanceRecord(metadata.seen, checkpoint.split)])
    metadata_json = json.dumps(replace(metadata, export=export_info, seen=provenance).as_dict())
    write = _write_openvino if get_export_format(path) == EXPORT_FORMATS["openvino"] else _write_onnx
    with suppress_library_logs():
        onnx_model = convert_to_onnx(checkpoint, batch_size)
    write(onnx_model, metadata_json, path, calibration)
    if end_to_end:
        _logger.info("Adding preprocessing and postprocessing to the graph.")
        with suppress_library_logs():
            onnx.save(wrap_network(onnx.load(path), metadata), path)


def _write_onnx(model: Any, metadata_json: str, path: Path, calibration: CalibrationBatches) -> None:
    model.metadata_props.add(key=METADATA_KEY, value=metadata_json)
    path.write_bytes(model.SerializeToString())
    if calibration:
        _logger.info("Quantizing the model to INT8.")
        quantize_onnx(path, calibration)


def _write_openvino(onnx_model: Any, metadata_json: str, path: Path, calibration: CalibrationBatches) -> None:
    _logger.info("Converting the model to OpenVINO IR.")
    with suppress_library_logs():
        openvino = import_offline("openvino")
        model = openvino.Core().read_model(onnx_model.SerializeToString())
    if calibration:
        _logger.info("Quantizing the model to INT8.")
        model = quantize_openvino(model, calibration)
    model.set_rt_info(metadata_json, METADATA_KEY)
    try:
        openvino.save_model(model, path, compress_to_fp16=False)
    except RuntimeError as error:  # the only error that its C++ streams raise for a full disk
        cause = f"the export could not be written. Is the disk full? ({str(error).strip().splitlines()[-1]})"
        raise OSError(errno.EIO, cause, os.fspath(path.parents[1])) from None


def _prepare_dataset(checkpoint: Checkpoint, dataset: DetectionDataset) -> DetectionDataset:
    """Apply the checkpoint's classes and splits to `dataset`."""
    metadata = checkpoint.metadata
    history = [ProvenanceRecord(metadata.seen, checkpoint.split)]
    source = dataset.remap_classes(metadata.class_names)
    # Verification compares two runtimes, so data leakage does not affect it.
    prepared = prepare_dataset(source, ImageCache(metadata.image_size), "validate", history, keep_leaks=True).source
    if not any(len(image.instances) for image in prepared.splits["val"]):
        raise UserError(f"The val split of {dataset.root} has no box, so it cannot verify an export.")
    return prepared


def _record_calibration_provenance(checkpoint: Checkpoint, dataset: DetectionDataset) -> Checkpoint:
    metadata = checkpoint.metadata
    history = ProvenanceRecord(metadata.seen, checkpoint.split)
    provenance = record_calibration_images(
        history, dataset, sample_calibration_images(dataset), ImageCache(metadata.image_size)
    )
    return replace(checkpoint, metadata=replace(metadata, seen=provenance))


def _get_precision(calibration: CalibrationBatches) -> str:
    return "int8" if calibration else "float32"
