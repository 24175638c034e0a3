"""`sync_batchnorm` for networks that contain timm's batch norm layers."""

from lightning import Trainer
from lightning.pytorch.plugins import LayerSync, TorchSyncBatchNorm
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from sa_yolo.core.errors import UserError
from sa_yolo.models.backbones.timm_models import convert_sync_batch_norm


class ReversibleSyncBatchNorm(LayerSync):
    """Replaces Lightning's plugin, which drops the activation of timm's `BatchNormAct2d`.

    That plugin also reverts to a class of its own, which is not fused for inference. This one restores the original
    layers. The `state_dict` keys are the same in both states.
    """

    def __init__(self) -> None:
        self._replaced_layers: list[tuple[nn.Module, str, nn.Module]] = []  # parent, attribute name, original layer

    def apply(self, model: nn.Module) -> nn.Module:
        for parent in list(model.modules()):
            for name, layer in list(parent.named_children()):
                if isinstance(layer, _BatchNorm) and not isinstance(layer, nn.SyncBatchNorm):
                    self._replaced_layers.append((parent, name, layer))
                    parent.add_module(name, convert_sync_batch_norm(layer))
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        for parent, name, layer in self._replaced_layers:
            synchronized = parent.get_submodule(name)
            # Moving a module to a device replaces its buffers, so the original layer's can be stale.
            layer.load_state_dict(synchronized.state_dict(keep_vars=True), assign=True)
            parent.add_module(name, layer.train(synchronized.training))
        self._replaced_layers = []
        return model


def configure_sync_batch_norm(trainer: Trainer) -> None:
    """Install `ReversibleSyncBatchNorm` if `trainer` has `sync_batchnorm=True`. Call it no later than `setup`."""
    strategy = trainer.strategy
    if type(getattr(strategy, "_layer_sync", None)) is TorchSyncBatchNorm:
        strategy._layer_sync = ReversibleSyncBatchNorm()  # type: ignore[attr-defined]


def require_sync_batch_norm_support(trainer: Trainer) -> None:
    """Raise a UserError where DistributedDataParallel would raise a ValueError."""
    strategy = trainer.strategy
    if trainer.state.fn == "fit" and getattr(strategy, "_layer_sync", None) and strategy.root_device.type == "cpu":
        raise UserError("--trainer.sync_batchnorm true requires GPUs, and the device is cpu. Set it to false.")
