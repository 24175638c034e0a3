"""Resolve a run: its settings, its data, and its model, which is new, fine-tuned or loaded from a checkpoint."""

from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from sa_yolo.config.model_spec import PRESETS, ModelSpec
from sa_yolo.config.settings import ModelSettings, ensure_list
from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import LabelledImage
from sa_yolo.core.metadata import ModelMetadata
from sa_yolo.data.curation.equipment_selection import NO_EQUIPMENT, select_equipment
from sa_yolo.data.curation.preparation import RunPurpose
from sa_yolo.data.curation.provenance import ProvenanceRecord, SplitRecord
from sa_yolo.data.curation.unlabelled import read_unlabelled_images
from sa_yolo.models.backbones.timm_models import TimmFeatures
from sa_yolo.models.checkpoint import Checkpoint
from sa_yolo.models.detection_model import DetectionModel
from sa_yolo.models.factory import build_from_spec
from sa_yolo.models.pretrained import resolve_initialization
from sa_yolo.models.transfer import read_weights, transfer_weights
from sa_yolo.training.data_setup import MIN_POLYGON_COUNT, DataSource, ResolvedData, resolve_data
from sa_yolo.training.distillation import DEFAULT_TEACHER, Teacher, load_teacher, resolve_teacher_name
from sa_yolo.training.optimization import resolve_optimization


@dataclass(frozen=True)
class ModelBundle:
    """A network, with everything that a checkpoint records about it."""

    network: DetectionModel
    metadata: ModelMetadata
    split: SplitRecord  # the names and sizes of the run's images
    notes: tuple[str, ...] = ()  # messages for the user about its initialization
    teacher: Teacher | None = None  # only for training
    unlabelled: tuple[LabelledImage, ...] = ()  # additional images for distillation

    @property
    def pretrained_part(self) -> nn.Module | None:
        """The submodule that was initialized from pretrained weights, if any."""
        has_pretrained_backbone = any(credit["use"] == "backbone" for credit in self.metadata.pretrained)
        return self.network.get_pretrained_layers() if has_pretrained_backbone else None


@dataclass(frozen=True)
class ResolvedRun:
    """The inputs of `DetectionModule` and `DetectionData`, with every automatic setting resolved."""

    settings: ModelSettings
    model: ModelBundle
    data: ResolvedData


def load_model(settings: ModelSettings, checkpoint: Checkpoint) -> ModelBundle:
    """Build the checkpoint's network. Raise a UserError if `settings` specify another architecture."""
    network = _build_network(settings.build_spec(checkpoint.spec), checkpoint.metadata.class_names, settings)
    checkpoint.load_into(network)
    return ModelBundle(network, checkpoint.metadata, checkpoint.split)


def resolve_run(
    settings: ModelSettings,
    source: DataSource,
    purpose: RunPurpose,
    model: ModelBundle | None = None,
    resumes: bool = False,
) -> ResolvedRun:
    """Resolve `settings` and `source` against each other. Neither is modified.

    Args:
        settings: The requested model settings.
        source: The dataset and the requested data settings.
        purpose: What the run does.
        model: An existing model. By default a new one is built for the dataset's classes.
        resumes: Whether training resumes, and so keeps its val and test splits.
    """
    if model is not None:
        run = _resolve_existing_model(settings, source, purpose, model, resumes)
    elif purpose == "fit":
        run = _resolve_new_model(settings, source)
    else:  # the Trainer's `ckpt_path` is about to replace this network, so nothing is downloaded for it
        run = _resolve_new_model(replace(settings, pretrained="none", teacher=None), source)
        run = replace(run, settings=replace(settings, second_look=run.settings.second_look))

    network, data_settings = run.model.network, run.data.settings
    is_fine_tuning = settings.init is not None
    optimization = resolve_optimization(settings.optimization, network, is_new=not is_fine_tuning)
    settings = replace(run.settings, optimization=optimization)
    if purpose == "fit":
        if settings.arch is None and (name := network.spec.changed(masks=False).name) in PRESETS:
            settings = replace(settings, arch=name)
        if data_settings.balance_sets is None:
            data_settings = replace(data_settings, balance_sets=is_fine_tuning)
        pretrained_part = run.model.pretrained_part
        if optimization.freeze_general and isinstance(pretrained_part, TimmFeatures):
            pretrained_part.freeze_general_layers()
    return ResolvedRun(settings, run.model, replace(run.data, settings=data_settings, has_masks=network.spec.masks))


def _resolve_new_model(settings: ModelSettings, source: DataSource) -> ResolvedRun:
    init = read_weights(Path(settings.init)) if settings.init else None
    if init and settings.pretrained not in ("auto", "none"):
        raise UserError("--model.init and --model.pretrained both specify the initial weights. Omit one of them.")
    initialization = resolve_initialization(
        settings.build_spec(init.spec if init else None), "none" if init else settings.pretrained
    )
    spec = initialization.spec
    settings = replace(
        settings,
        teacher=resolve_teacher_name(settings, spec, has_unlabelled=source.settings.unlabelled is not None),
        second_look=bool(init and init.metadata.second_look) if settings.second_look is None else settings.second_look,
    )
    teacher = _load_requested_teacher(settings, spec)

    provenance = [
        *([ProvenanceRecord(init.metadata.seen, init.split)] if init else []),
        *_list_teacher_provenance(teacher),
    ]
    data = resolve_data(source, "fit", None, provenance, init_metadata=init.metadata if init else None)
    spec, mask_notes = _resolve_masks(settings, spec, data)
    network = _build_network(spec, data.class_names, settings)
    data = replace(data, settings=replace(data.settings, padding=data.settings.padding or network.padding))

    if init:
        notes = [transfer_weights(init, network, data.class_names)]
        credits = init.metadata.pretrained
    else:
        credits = initialization.load_into(network)
        notes = [f"The backbone starts from {credit['source']} (licence: {credit['licence']})." for credit in credits]
    notes += mask_notes
    notes += ensure_list(network.fit_anchors(data.compute_box_sizes()))
    equipment = [name for name in init.metadata.equipment if name in data.class_names] if init else []
    if data.settings.equipment is None and not equipment:
        settled_names = init.metadata.class_names if init else ()
        equipment, messages = select_equipment(data.prepared.labelled.images, data.class_names, settled_names)
        notes += messages
    metadata = ModelMetadata(spec.as_dict(), data.class_names, data.image_size, pretrained=credits, equipment=equipment)
    if spec.masks:
        metadata = replace(metadata, box_only_classes=data.list_box_only_classes())
    model = _record_data(ModelBundle(network, metadata, {}, tuple(notes)), settings, data)
    return ResolvedRun(settings, _attach_teacher(model, teacher, data), data)


def _resolve_masks(settings: ModelSettings, spec: ModelSpec, data: ResolvedData) -> tuple[ModelSpec, list[str]]:
    """Return `spec` with a mask head if one is to be trained, and messages for the user."""
    if settings.masks is False or not spec.supports_masks:
        return spec, []
    box_only_classes = data.list_box_only_classes()
    if box_only_classes == data.class_names:
        remedy = "`sa-yolo segment` adds polygons to a dataset of boxes."
        if settings.masks is True:
            raise UserError(
                f"model.masks=true requires a class with polygons for {MIN_POLYGON_COUNT} or for half of its training "
                f"instances, and there is none. {remedy}"
            )
        notes = [f"The labels have too few polygons, so the mask head of --model.init is dropped. {remedy}"]
        return spec.changed(masks=False), notes if spec.masks else []
    notes = ["The labels have polygons, so the model learns masks too. For boxes only, give --model.masks false."]
    if box_only_classes:
        notes.append(f"These classes have too few polygons, and get boxes only: {', '.join(box_only_classes)}.")
    return spec.changed(masks=True), notes


def _resolve_existing_model(
    settings: ModelSettings, source: DataSource, purpose: RunPurpose, model: ModelBundle, resumes: bool
) -> ResolvedRun:
    if settings.second_look is None:
        settings = replace(settings, second_look=model.metadata.second_look)
    teacher = _load_requested_teacher(settings, model.network.spec) if purpose == "fit" else None
    provenance = [ProvenanceRecord(model.metadata.seen, model.split), *_list_teacher_provenance(teacher)]
    data = resolve_data(source, purpose, model.metadata, provenance, resumes=resumes)
    if purpose in ("fit", "calibrate"):
        model = _record_data(replace(model, notes=()), settings, data)
    if purpose == "fit":
        model = _attach_teacher(model, teacher, data)
    return ResolvedRun(settings, model, data)


def _build_network(spec: ModelSpec, class_names: list[str], settings: ModelSettings) -> DetectionModel:
    network = build_from_spec(spec, len(class_names), settings.backend)
    if settings.small_boxes:
        network.enable_small_box_mode()
    return network


def _record_data(model: ModelBundle, settings: ModelSettings, data: ResolvedData) -> ModelBundle:
    """Return `model` with the input geometry and the provenance of `data` in its metadata."""
    if settings.second_look and data.padding == "square":
        raise UserError(
            "model.second_look requires a YOLO with tight padding, because a square export has a fixed input size. "
            "Set --model.second_look false, or omit --data.padding square."
        )
    metadata = replace(
        model.metadata,
        image_size=data.image_size,
        padding=data.padding,
        tile_size=data.tile_size,
        second_look=bool(settings.second_look),
        seen=data.prepared.seen,
        equipment=_resolve_equipment(model.metadata, data),
    )
    return replace(model, metadata=metadata, split=data.prepared.split)


def _resolve_equipment(metadata: ModelMetadata, data: ResolvedData) -> list[str]:
    """Return the classes in `data.equipment`, or else the model's current equipment classes."""
    if data.settings.equipment is None:
        return metadata.equipment
    names = ensure_list(data.settings.equipment)
    if names == [NO_EQUIPMENT] and NO_EQUIPMENT not in metadata.class_names:
        return []
    for name in names:
        if name not in metadata.class_names:
            raise UserError(f"--data.equipment {name} is no class. The classes are {', '.join(metadata.class_names)}.")
    if set(names) == set(metadata.class_names):
        raise UserError("--data.equipment names every class, so the model would report no defect. Omit one of them.")
    return names


def _load_requested_teacher(settings: ModelSettings, student: ModelSpec) -> Teacher | None:
    if settings.teacher in (None, "none"):
        return None
    if not student.is_yolo:
        raise UserError(f"--model.teacher and --data.unlabelled are for the YOLO families, got {student.name}.")
    return load_teacher(settings.teacher)


def _list_teacher_provenance(teacher: Teacher | None) -> list[ProvenanceRecord]:
    """A teacher's training images count as the student's, for the data leakage check."""
    checkpoint = teacher.checkpoint if teacher else None
    return [ProvenanceRecord(checkpoint.metadata.seen, checkpoint.split)] if checkpoint else []


def _attach_teacher(model: ModelBundle, teacher: Teacher | None, data: ResolvedData) -> ModelBundle:
    """Return `model` with `teacher` and the unlabelled images, and with both recorded in its metadata."""
    directory = data.settings.unlabelled
    if teacher is None:
        if directory:
            raise UserError("--data.unlabelled requires a teacher. Set --model.teacher to a checkpoint or dinov2.")
        return replace(model, teacher=None, unlabelled=())

    new_credits = [credit for credit in teacher.credits if credit not in model.metadata.pretrained]
    metadata = replace(model.metadata, pretrained=model.metadata.pretrained + new_credits)
    notes = [*model.notes, f"The teacher is {teacher.description}."]
    if DEFAULT_TEACHER in teacher.description and model.pretrained_part is None:
        notes.append(
            "`--config best` starts from a pretrained backbone instead, which learns much more from few images."
        )
    images: list[LabelledImage] = []
    if directory:
        images, provenance, message = read_unlabelled_images(
            Path(directory), data.prepared.source, metadata.seen, data.cache
        )
        teacher.require_shared_class(metadata.class_names)
        metadata = replace(metadata, seen=provenance)
        notes.append(message)
    return replace(model, metadata=metadata, notes=tuple(notes), teacher=teacher, unlabelled=tuple(images))
