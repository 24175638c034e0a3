"""Build and validate a Lightning Trainer, and contain its side effects on the host process."""

import logging
import signal
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import Checkpoint as CheckpointCallback
from lightning.pytorch.callbacks import ProgressBar as AnyProgressBar
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.seed import isolate_rng

from sa_yolo.config.settings import ModelSettings, ensure_list
from sa_yolo.core.errors import UserError
from sa_yolo.models.detection_model import DetectionModel
from sa_yolo.models.yolo import Yolo
from sa_yolo.system import hardware
from sa_yolo.system.device_description import require_backend
from sa_yolo.system.environment import preserve_environment
from sa_yolo.torch_inference.selection import should_use_cuda_graphs
from sa_yolo.training.checkpoint_io import AtomicCheckpointIO
from sa_yolo.training.progress import ProgressBar
from sa_yolo.training.stock_callbacks import configure_learning_rate_monitors, translate_configuration_errors
from sa_yolo.training.sync_batch_norm import configure_sync_batch_norm, require_sync_batch_norm_support

# Advice from Lightning that does not apply here.
_IGNORED_WARNINGS = (
    ".*is smaller than the logging interval",
    ".*when logging on epoch level in distributed setting",
    ".*Found .* module.s. in eval mode",
    ".*LeafSpec.*is deprecated",
    ".*to ensure each sample/batch gets evaluated exactly once",
    ".*resuming from a checkpoint that ended before the epoch ended",
    ".*Grad strides do not match bucket view strides",
)
# Lightning sets these, and never restores them.
_LIGHTNING_VARIABLES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS", "CUBLAS_WORKSPACE_CONFIG")


def build_trainer(options: Mapping[str, Any], callbacks: Sequence[Callback] = (), verbose: bool = True) -> Trainer:
    """Build a Trainer from the user's `options`. Required plugins are added here, so no config can replace them."""
    options = dict(options)
    if options.get("accelerator", "auto") == "auto":
        options["accelerator"] = hardware.get_default_device().type
    if options.get("precision") is None:
        device_type = "cuda" if options["accelerator"] == "gpu" else str(options["accelerator"])
        options["precision"] = "bf16-mixed" if hardware.has_fast_bfloat16(device_type) else "32-true"

    all_callbacks = [*ensure_list(options.get("callbacks")), *callbacks]
    has_bar = any(isinstance(callback, AnyProgressBar) for callback in all_callbacks)
    if options.get("enable_progress_bar") is None:
        options["enable_progress_bar"] = has_bar or (verbose and sys.stdout.isatty())
    if options["enable_progress_bar"] and not has_bar:
        all_callbacks.append(ProgressBar())
    if any(isinstance(callback, CheckpointCallback) for callback in all_callbacks):
        options["enable_checkpointing"] = True
    logger = options.get("logger")
    options |= {
        "callbacks": all_callbacks,
        "logger": False if isinstance(logger, bool) else ensure_list(logger),  # metrics.csv replaces the default logger
        "plugins": [*ensure_list(options.get("plugins")), AtomicCheckpointIO()],
        "use_distributed_sampler": False,
    }
    try:
        with contain_lightning_effects():
            return Trainer(**options)
    except (ValueError, TypeError) as error:
        raise UserError(f"The trainer's settings cannot be used: {error}") from None


def check_trainer(trainer: Trainer, settings: ModelSettings, network: DetectionModel) -> None:
    """Raise a UserError if `network` cannot run under `trainer`, and adapt the Trainer's plugins and callbacks."""
    if trainer.precision.endswith("16-true"):
        raise UserError(f"--trainer.precision {trainer.precision} cannot hold box coordinates. Use bf16-mixed or 32.")
    require_sync_batch_norm_support(trainer)
    configure_sync_batch_norm(trainer)
    configure_learning_rate_monitors(trainer)
    require_backend(settings.backend, trainer.strategy.root_device, get_feature_dtype(trainer))
    if settings.cuda_graphs is True:
        should_use_cuda_graphs(True, network.spec, trainer.strategy.root_device)  # raises where it cannot be met
    if settings.compile and not isinstance(network, Yolo):
        raise UserError(f"--model.compile is for the YOLO families, got {network.spec.name}.")


def get_feature_dtype(trainer: Trainer) -> torch.dtype:
    """Return the dtype of the network's feature maps under this Trainer."""
    types = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16, "64-true": torch.float64}
    return types.get(trainer.precision, torch.float32)


@contextmanager
def seed_temporarily(seed: int) -> Iterator[None]:
    """Seed every random number generator, and afterwards restore their states and torch's determinism flags."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmark = torch.backends.cudnn.benchmark
    try:
        with preserve_environment(*_LIGHTNING_VARIABLES), isolate_rng(include_cuda=torch.cuda.is_initialized()):
            seed_everything(seed, verbose=False)
            yield
    finally:
        if deterministic != torch.are_deterministic_algorithms_enabled():  # the setter imports the whole compiler
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
        torch.backends.cudnn.benchmark = benchmark


@contextmanager
def contain_lightning_effects() -> Iterator[None]:
    """Suppress Lightning's banners and tips, and translate its exits and errors into specific exceptions."""
    loggers = [logging.getLogger(f"lightning.{part}") for part in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        with warnings.catch_warnings(), translate_configuration_errors():
            for message in _IGNORED_WARNINGS:
                warnings.filterwarnings("ignore", f"(?s){message}")
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            yield
    except torch.OutOfMemoryError:
        raise UserError("The GPU ran out of memory. Lower --data.batch_size or --data.image_size.") from None
    except SIGTERMException:  # Lightning would exit with status 0, as if the work were done
        raise SystemExit(128 + signal.SIGTERM) from None
    except SystemExit as error:
        if not isinstance(error.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, on_interrupt)  # Lightning ignores further SIGINTs, and exits the process
        raise KeyboardInterrupt from None
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
