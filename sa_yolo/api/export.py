"""`sa_yolo.export_model`: export a checkpoint to a file that runs without torch."""

import os
from collections.abc import Mapping
from pathlib import Path

from sa_yolo.config.recipe import load_stored_recipe
from sa_yolo.config.settings import Paths, ensure_list
from sa_yolo.core.errors import UserError
from sa_yolo.data.detection_dataset import LabelFormat
from sa_yolo.data.formats import read_dataset
from sa_yolo.export import exporter
from sa_yolo.export.exporter import Export
from sa_yolo.inference.runtimes import EXPORT_FORMATS, ExportFormat, get_export_format
from sa_yolo.io import files
from sa_yolo.models.checkpoint import read_checkpoint
from sa_yolo.system.threads import limit_threads


def export_model(
    checkpoint: str | os.PathLike[str],
    format: str = "onnx",
    *,
    out: str | os.PathLike[str] | None = None,
    batch: int | None = 1,
    int8: bool = False,
    end_to_end: bool = False,
    data: Paths | None = None,
    data_format: LabelFormat | None = None,
    max_loss: float | None = None,
    threads: int | None = None,
) -> Export:
    """Export a checkpoint and verify that the detections match, as `sa-yolo export` does.

    Args:
        checkpoint: Such as a run's best.ckpt.
        format: onnx or openvino.
        out: A .onnx or .xml file, or a directory; by default a new directory under runs/.
        batch: The fixed batch size, or None for a dynamic one.
        int8: Whether to quantize it, calibrating on the train split of `data`.
        end_to_end: Whether the ONNX graph includes resizing, TTA, the thresholds and NMS, for other programs.
        data: A dataset, on whose val split the two are compared. Without one, synthetic scenes are used.
        data_format: The label format, if the directory contains more than one.
        max_loss: The maximum loss of mAP50, in points; by default 0.5, or 1.5 with `int8`.
        threads: The maximum number of CPU threads.

    Raises:
        UserError: If the export differs too much from its checkpoint. Only its report is then written.

    Example:
        >>> exported = sa_yolo.export_model("runs/fit-1/best.ckpt", format="onnx", out="model.onnx")  # doctest: +SKIP
        >>> detector = sa_yolo.load(exported.path)  # doctest: +SKIP
    """
    if format not in EXPORT_FORMATS:
        raise UserError(f"There is no export format {format!r}. Choose from {', '.join(EXPORT_FORMATS)}.")
    if batch is not None and batch < 1:
        raise UserError(f"An export's batch is 1 or more, not {batch}.")
    if int8 and not data:
        raise UserError("--int8 is calibrated on your training images. Give --data too.")
    if end_to_end and format != "onnx":
        raise UserError(f"--end-to-end requires --format onnx, got {format}.")
    if end_to_end and batch != 1:
        raise UserError(f"--end-to-end takes one image of any size, got --batch {batch or 'dynamic'}. Omit --batch.")
    source = read_checkpoint(checkpoint)
    if not source.spec.is_yolo:
        raise UserError(f"Only the YOLO families export, and {checkpoint} is {source.spec.family}.")
    if end_to_end and source.metadata.tile_size:
        raise UserError(
            f"--end-to-end cannot export {checkpoint}, which runs in tiles of {source.metadata.tile_size} px: the "
            "graph neither cuts nor merges tiles, so it would miss small defects. Export without --end-to-end and run "
            "it with sa_yolo, or make an untiled model with `sa-yolo calibrate --no-tile`."
        )
    dataset = None
    if data:
        renames: Mapping[str, str] = load_stored_recipe(source.settings)["data"].get("rename") or {}
        dataset = read_dataset(ensure_list(data), data_format).rename_classes(renames)

    requested_directory, name = _split_output_path(
        None if out is None else Path(out).expanduser(), EXPORT_FORMATS[format]
    )
    names = [file.name for file in EXPORT_FORMATS[format].list_files(Path(name))]
    inputs = dataset.roots if dataset else []
    with limit_threads(threads), files.lock_output_directory(requested_directory, "export", names, inputs) as directory:
        max_loss_fraction = None if max_loss is None else max_loss / 100
        result = exporter.export_checkpoint(
            source, directory / name, batch, int8, dataset, max_loss_fraction, end_to_end
        )
    if result.failures:
        remedy = " Export without --int8, or raise --max-loss." if int8 else ""
        causes = "; ".join(result.failures)
        raise UserError(f"{result.summary}\nThe export was not kept: {causes}. See {result.report_path}.{remedy}")
    return result


def _split_output_path(out: Path | None, format: ExportFormat) -> tuple[Path | None, str]:
    """Return the requested directory, and the file name."""
    if out is None or get_export_format(out) is None:
        return out, format.default_name
    if out.suffix != format.suffix:
        raise UserError(
            f"--out {out} does not match --format {format.name}. Give a {format.suffix} file or a directory."
        )
    return out.parent, out.name
