"""Optional logging to Weights & Biases. Everything that is logged is also a file in the run directory."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_info

from sa_yolo.config.settings import WandbSettings
from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.core.letterbox import Letterbox
from sa_yolo.core.polygons import fill_polygons, transform_polygons
from sa_yolo.evaluation.metrics import HEADLINE_METRICS, RECALL_THRESHOLDS, Evaluation
from sa_yolo.evaluation.plots import iterate_samples
from sa_yolo.evaluation.scores import MASK_METRICS
from sa_yolo.io.files import write_text
from sa_yolo.io.images import decode_image
from sa_yolo.system.environment import preserve_environment

RUN_ID = "wandb_id.txt"
_MAX_IMAGE_SIDE = 960
_MAX_MASK_LABEL = 255


@contextmanager
def open_wandb_logger(settings: WandbSettings, directory: Path, job_type: str) -> Iterator[WandbLogger]:
    """Yield the logger of the one W&B run for `directory`. Without a login it logs offline, and never prompts."""
    if find_spec("wandb") is None:
        raise UserError("--config wandb needs the wandb package. Run `pip install wandb`.")
    with preserve_environment("WANDB_ERROR_REPORTING", "WANDB_DATA_DIR"):
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        # Artifacts are staged in the run directory. The default is under the home directory, which may be read-only.
        os.environ.setdefault("WANDB_DATA_DIR", str(directory.absolute() / "wandb"))
        mode = _select_mode()
        id_file = directory / RUN_ID
        logger = WandbLogger(
            name=settings.name or directory.name,
            save_dir=directory,
            mode=mode,
            id=id_file.read_text().strip() if id_file.exists() else None,
            job_type=job_type,
            project=settings.project,
            entity=settings.entity,
            group=settings.group,
        )
        run = logger.experiment
        exit_code = 1
        try:
            if job_type != "benchmark":  # benchmarks share a directory
                write_text(id_file, f"{run.id}\n")
            yield logger
            exit_code = 0
        finally:
            run.finish(exit_code)


def log_evaluation(settings: WandbSettings, logger: WandbLogger, split: str, evaluation: Evaluation | None) -> None:
    if evaluation is None:
        return
    import wandb

    names = evaluation.class_names
    columns = ["boxes", *HEADLINE_METRICS, *(MASK_METRICS if evaluation.has_masks else ())]
    rows = [[name, *(row[key] for key in columns)] for name, row in evaluation.metrics["per_class"].items()]
    content: dict[str, Any] = {
        "per_class": wandb.Table(["class", *columns], rows),
        "confusion_matrix": _build_confusion_chart(evaluation, f"Boxes on {split}"),
    }
    present = np.flatnonzero(~np.isnan(evaluation.precision_curves[:, 0])).tolist()
    if present:
        curves = evaluation.precision_curves[present].tolist()
        keys = [names[label] for label in present]
        title = f"Precision on {split}, at IoU 0.5"
        content["pr_curves"] = wandb.plot.line_series(RECALL_THRESHOLDS.tolist(), curves, keys, title, "recall")
    if settings.photos:
        content["detections"] = [
            _build_annotated_image(image, detections, names, evaluation.has_masks)
            for image, detections in iterate_samples(evaluation)
        ]
    logger.experiment.log({f"{split}/{key}": value for key, value in content.items()})


def log_checkpoint(settings: WandbSettings, logger: WandbLogger, path: Path) -> None:
    """Log the checkpoint at `path` as a model artifact that an offline run can upload from another machine."""
    if not (settings.checkpoint and path.exists()):
        return
    import wandb

    run = logger.experiment
    artifact = wandb.Artifact(f"model-{run.id}", "model")
    if run.offline:
        # wandb records a staged file by its absolute path, and an immutable one by the path that is passed. `run.dir`
        # is relative if the output directory is. The copy keeps its digest when a resumed run replaces `path`.
        snapshot_path = shutil.copy(path, run.dir)
        artifact.add_file(snapshot_path, policy="immutable")
        run.save(snapshot_path, base_path=run.dir)  # `wandb sync` finds a run file from any working directory
    else:
        artifact.add_file(str(path))
    run.log_artifact(artifact, aliases=["best"])


def log_study(settings: WandbSettings, directory: Path, rows: list[dict[str, Any]]) -> None:
    with open_wandb_logger(settings, directory, "table") as logger:
        logger.log_table("study/table", list(rows[0]), [list(row.values()) for row in rows])
        # Plots also come as PDF. The other PNG files show dataset images.
        image_paths = [
            path for path in sorted(directory.glob("*.png")) if settings.photos or path.with_suffix(".pdf").exists()
        ]
        logger.log_image("study/figures", list(map(str, image_paths)), caption=[path.stem for path in image_paths])


def _build_confusion_chart(evaluation: Evaluation, title: str) -> Any:
    import wandb

    axis_labels = [*evaluation.class_names, "background"]
    counts = np.ndenumerate(evaluation.compute_confusion_matrix())
    cells = [[axis_labels[actual], axis_labels[predicted], int(count)] for (actual, predicted), count in counts]
    columns = ["Actual", "Predicted", "nPredictions"]  # W&B's chart fixes these names
    table = wandb.Table(list(columns), cells)
    return wandb.plot_table("wandb/confusion_matrix/v1", table, {name: name for name in columns}, {"title": title})


def _build_annotated_image(image: LabelledImage, detections: Instances, names: list[str], has_masks: bool) -> Any:
    import wandb

    def build_layer(item: Instances, scores: list[dict[str, float]]) -> dict[str, Any]:
        normalized_boxes = (item.boxes / np.array([image.width, image.height] * 2)).tolist()
        boxes = [
            {"position": dict(zip(("minX", "minY", "maxX", "maxY"), corners, strict=True))}
            | {"class_id": label, "box_caption": names[label], "scores": score}
            for corners, label, score in zip(normalized_boxes, item.labels.tolist(), scores, strict=True)
        ]
        return {"box_data": boxes, "class_labels": dict(enumerate(names))}

    letterbox = Letterbox(image.width, image.height, min(_MAX_IMAGE_SIDE, max(image.width, image.height)))
    layers = {
        "labelled": build_layer(image.instances, [{}] * len(image.instances)),
        "detected": build_layer(detections, [{"score": score} for score in detections.scores.tolist()]),
    }
    pixels = letterbox.resize(decode_image(image.path, _MAX_IMAGE_SIDE))
    mask_layers = None
    if has_masks:
        sources = {"labelled": image.instances.select(image.instances.has_masks), "detected": detections}
        mask_layers = {
            key: _build_mask_layer(instances, letterbox.scale_factors[:2], pixels.shape[:2], names)
            for key, instances in sources.items()
        }
    return wandb.Image(pixels, caption=image.path.name, boxes=layers, masks=mask_layers)


def _build_mask_layer(
    instances: Instances, scale: np.ndarray, shape: tuple[int, ...], names: list[str]
) -> dict[str, Any]:
    """Return a W&B mask: a uint8 map of labels, with the highest score on top. Labels from 255 on do not fit in it."""
    background = min(len(names), _MAX_MASK_LABEL)
    label_map = np.full(shape, background, np.uint8)
    for rings, label in zip(instances.polygons[::-1], instances.labels[::-1].tolist(), strict=True):
        if rings and label < background:
            label_map[fill_polygons(transform_polygons(rings, scale), shape[1], shape[0])] = label
    return {"mask_data": label_map, "class_labels": dict(enumerate([*names[:background], "background"]))}


def _select_mode() -> str:
    """Return the W&B mode that the user configured, or "offline" if that mode needs a login and there is none."""
    import wandb

    settings = wandb.setup().settings
    if settings.mode in ("offline", "dryrun", "disabled") or has_login():
        return settings.mode
    rank_zero_info("No W&B login, so logging offline. To upload: `wandb login`, then `wandb sync` as it says.")
    return "offline"


def has_login() -> bool:
    """Return whether wandb has credentials for its configured server. It never prompts."""
    import wandb

    try:
        # During an active run, `wandb.login` returns False whatever the credentials are.
        return wandb.run is not None or wandb.login(prompt=False, verify=False)
    except wandb.errors.AuthenticationError as error:
        raise UserError(f"The W&B credentials are invalid ({error}). Run `wandb login --relogin`.") from None


def require_login() -> None:
    if not has_login():
        raise UserError("This needs a W&B account. Run `wandb login` first.")
