"""A detection dataset as a LightningDataModule."""

import math
import os
import weakref
from dataclasses import replace
from functools import partial
from typing import Any, Self, Unpack, cast

import torch
from lightning import LightningDataModule, Trainer

from sa_yolo.config.arguments import DataArguments, get_hyperparameters, merge_settings, read_config_section
from sa_yolo.config.settings import DataSettings, Paths
from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import LabelledImage
from sa_yolo.data.loading import dataset, heuristics
from sa_yolo.data.loading.augmentation import Augmenter
from sa_yolo.data.loading.loader import BatchLoader, EvaluationLoader, TrainingLoader
from sa_yolo.system.process import count_usable_cores
from sa_yolo.training.data_setup import DataSource, ResolvedData, read_data_source
from sa_yolo.training.hyperparameters import set_hyperparameters

_MAX_DEFAULT_WORKERS = 8
_CORES_PER_CPU_WORKER = 8  # on a CPU, workers compete with the network for cores


class DetectionData(LightningDataModule):
    """A labelled dataset in any supported format, for a `DetectionModule`. `Trainer.predict` uses its test split.

    Args:
        path: The dataset directory, or a list of directories to merge by class name.
        config: A shipped config's name, such as best, or a YAML file. The other arguments override its `data` section.
        **settings: Any other field of `sa_yolo.config.DataSettings`, such as `image_size` or `batch_size`.

    Example:
        >>> data = DetectionData("images/", config="best", augmentation={"mosaic": 0.5})  # doctest: +SKIP
    """

    def __init__(
        self,
        path: str | list[str] | Paths | None = None,
        *,
        config: str | os.PathLike | None = None,
        **settings: Unpack[DataArguments],  # type: ignore[misc]
    ) -> None:
        super().__init__()
        layers = (read_config_section(config, "data"), {} if path is None else {"path": path}, settings)
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0))  # set by `seed_everything`
        self._initialize(read_data_source(merge_settings(DataSettings, *layers), seed))

    @classmethod
    def from_resolved(cls, resolved: ResolvedData) -> Self:
        """Build a data module from resolved data, without reading the dataset again."""
        data = cls.__new__(cls)
        LightningDataModule.__init__(data)
        data._initialize(resolved.source)
        data.resolved = resolved
        return data

    def _initialize(self, source: DataSource) -> None:
        self.source = source
        self.class_scores: list[float] = []  # each class's latest val AP, for class-weighted sampling
        self._resolved: ResolvedData | None = None
        self._loaders: list[weakref.ref[BatchLoader]] = []
        set_hyperparameters(self, get_hyperparameters(source.settings))

    @property
    def resolved(self) -> ResolvedData:
        """The splits and the input geometry. Both depend on the model, so `DetectionModule.setup` sets this."""
        if self._resolved is None:
            raise UserError("This DetectionData is not set up yet. Pass it to a Trainer with a DetectionModule.")
        return self._resolved

    @resolved.setter
    def resolved(self, resolved: ResolvedData) -> None:
        self._resolved = resolved
        set_hyperparameters(self, get_hyperparameters(resolved.settings))

    @property
    def settings(self) -> DataSettings:
        """The resolved settings or, before the first Trainer call, the requested ones."""
        return (self._resolved or self.source).settings

    @property
    def class_names(self) -> list[str]:
        return self.resolved.class_names

    @property
    def notes(self) -> list[str]:
        """Messages about the data, from the latest Trainer call."""
        return list(self._resolved.notes) if self._resolved else []

    @property
    def batch_size(self) -> int:
        """`Tuner.scale_batch_size` sets this. Without it, the Tuner would set `hparams`, which has no effect."""
        return self.settings.batch_size

    @batch_size.setter
    def batch_size(self, batch_size: int) -> None:
        self.source = replace(self.source, settings=replace(self.source.settings, batch_size=batch_size))
        self.hparams["batch_size"] = batch_size
        if self._resolved is not None:
            self.resolved = replace(self._resolved, settings=replace(self.settings, batch_size=batch_size))

    def state_dict(self) -> dict[str, Any]:
        return {"class_scores": self.class_scores}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.class_scores[:] = state_dict["class_scores"]

    def teardown(self, stage: str) -> None:
        self._close_loaders()

    def on_exception(self, exception: BaseException) -> None:
        self._close_loaders()

    def train_dataloader(self) -> TrainingLoader:
        images = self.resolved.list_epoch_images()
        sampler = self._build_sampler(len(images), self.settings.repeats or 1)
        if self.settings.class_weighted_sampling:
            sampler.compute_weights = partial(dataset.compute_image_weights, images, self.class_scores)
        return self._build_training_loader(images, sampler)

    def unlabelled_dataloader(self, images: list[LabelledImage]) -> TrainingLoader:
        """Return a loader that augments `images` as for training, and has a full batch for every training step."""
        global_batch_size = self.batch_size * self._get_trainer().world_size
        sample_count = self._count_epoch_samples()
        sampler = self._build_sampler(len(images), math.ceil((sample_count + global_batch_size) / len(images)))
        # The loader ends with the labelled epoch, so that it prefetches the next epoch instead of unused batches.
        return self._build_training_loader(images, sampler, math.ceil(sample_count / global_batch_size))

    def val_dataloader(self) -> EvaluationLoader:
        return self._build_evaluation_loader("val")

    def test_dataloader(self) -> EvaluationLoader:
        return self._build_evaluation_loader("test")

    def predict_dataloader(self) -> EvaluationLoader:
        return self._build_evaluation_loader("test")

    def _count_epoch_samples(self) -> int:
        return (self.settings.repeats or 1) * len(self.resolved.list_epoch_images())

    def _build_sampler(self, image_count: int, repeat_count: int) -> dataset.EpochSampler:
        trainer = self._get_trainer()
        # Passed here, because on resuming Lightning starts the workers before it calls `set_epoch`.
        epoch = trainer.fit_loop.epoch_progress.current.processed  # type: ignore[attr-defined]
        seed = self.source.seed
        return dataset.EpochSampler(image_count, seed, epoch, trainer.global_rank, trainer.world_size, repeat_count)

    def _build_training_loader(
        self, images: list[LabelledImage], sampler: dataset.EpochSampler, max_batch_count: int | None = None
    ) -> TrainingLoader:
        trainer, data = self._get_trainer(), self.resolved
        samples_per_step = self.batch_size * trainer.world_size * trainer.accumulate_grad_batches
        epoch_count = round(compute_epoch_count(trainer, math.ceil(self._count_epoch_samples() / samples_per_step)))
        augmenter = Augmenter(self.settings.augmentation, self._compute_training_size())
        if not data.tile_size:  # tiles are read from other cache entries
            data.cache.preload_images(images)
        samples = dataset.TrainingDataset(
            images, data.cache, augmenter, self.source.seed, epoch_count, data.tile_size, data.has_masks
        )
        loader = TrainingLoader(
            samples, sampler, self.batch_size, self._choose_worker_count(), self._should_pin_memory(), max_batch_count
        )
        self._loaders.append(weakref.ref(loader))
        return loader

    def _compute_training_size(self) -> tuple[int, int]:
        data = self.resolved
        if data.padding == "square":
            return data.image_size, data.image_size
        return heuristics.compute_input_size(data.get_images("train"), data.image_size, data.tile_size)

    def _build_evaluation_loader(self, split: str) -> EvaluationLoader:
        trainer, data = self._get_trainer(), self.resolved
        images = data.get_images(split)
        letterboxes = [data.build_letterbox(image) for image in images]
        batches = dataset.shard_evaluation_batches(
            letterboxes, self.batch_size, trainer.global_rank, trainer.world_size
        )
        samples = dataset.EvaluationDataset(images, letterboxes, data.cache)
        loader = EvaluationLoader(samples, batches, self._choose_worker_count(), self._should_pin_memory())
        self._loaders.append(weakref.ref(loader))
        return loader

    def _close_loaders(self) -> None:
        """Lightning reuses a loader in a later call, as after `Tuner.lr_find`, so live ones stay registered."""
        self._loaders = [reference for reference in self._loaders if reference() is not None]
        for reference in self._loaders:
            if (loader := reference()) is not None:
                loader.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loaders": []}  # weak references cannot be pickled

    def _choose_worker_count(self) -> int:
        if self.settings.workers is not None:
            return self.settings.workers
        core_count = count_usable_cores() // self._get_trainer().num_devices
        worker_count = max(0, core_count - 1) if self._is_on_gpu() else core_count // _CORES_PER_CPU_WORKER
        return min(worker_count, _MAX_DEFAULT_WORKERS)

    def _should_pin_memory(self) -> bool:
        return self._is_on_gpu() and torch.cuda.is_available()

    def _is_on_gpu(self) -> bool:
        return self._get_trainer().strategy.root_device.type == "cuda"

    def _get_trainer(self) -> Trainer:
        return cast(Trainer, self.trainer)


def compute_epoch_count(trainer: Trainer, steps_per_epoch: float) -> float:
    """Return the run's length in epochs, by whichever of `max_epochs` and `max_steps` is reached first."""
    limits = [limit for limit in (trainer.max_epochs or 0, trainer.max_steps / steps_per_epoch) if limit > 0]
    if not limits:
        raise UserError("The schedule requires a finite run length. Set --trainer.max_epochs to 1 or more.")
    return min(limits)
