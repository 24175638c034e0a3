"""timm models as feature extractors. Building one downloads nothing."""

from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from sa_yolo.core.errors import UserError
from sa_yolo.models.layers.blocks import ConvChain, FusableModule
from sa_yolo.models.layers.depthwise import DepthwiseConv2d, convert_depthwise_layers
from sa_yolo_kernels.tracing import is_exporting

TOKEN_STRIDE = 16  # a plain transformer's inputs are scaled so that it has one token for each location of P4
_PROBE_SHAPE = (1, 3, 64, 96)
_EARLY_LEVEL = 2  # up to stride 4, features are edges and colours, which transfer to any dataset
# In the blocks of the shipped recipes' backbones: each convolution, and the layer that alone reads its output.
# Class names are qualified by module, because other timm models have other blocks of the same names.
_FUSABLE_CHAINS: dict[str, dict[str, str | None]] = {
    "mobilenetv3.MobileNetV3Features": {"conv_stem": "bn1"},
    "_efficientnet_blocks.ConvBnAct": {"conv": "bn1"},
    "conv_bn_act.ConvNormAct": {"conv": "bn"},
    "convnext.ConvNeXtBlock": {"conv_dw": None},
    "mlp.Mlp": {"fc1": "act", "fc2": None},
}


class PublishedWeights(NamedTuple):
    """timm's metadata for one set of published weights."""

    repository: str  # on the Hugging Face Hub
    licence: str


def find_published_weights(name: str) -> PublishedWeights:
    """Look up a name such as resnet18.a1_in1k. A name without a tag selects timm's default weights."""
    config = _get_pretrained_config(name)
    if not config.hf_hub_id:
        raise UserError(f"timm has no weights for {name}. Give --model.pretrained another name, a directory, or none.")
    repository = config.hf_hub_id
    if repository == "timm/":  # timm's shorthand for a repository that is named after the weights
        repository += f"{config.architecture}.{config.tag}"
    return PublishedWeights(repository, config.license or "unknown")


def get_default_normalization(architecture: str) -> tuple[list[float], list[float]]:
    """Return the mean and the standard deviation of an architecture's default input normalization."""
    config = _get_pretrained_config(architecture)
    return list(config.mean), list(config.std)


def read_weights(architecture: str, file: Path) -> dict[str, Tensor]:
    """Return a safetensors file's weights under timm's current names, without the classifier."""
    timm = _import_timm()
    from safetensors import SafetensorError

    source = {"file": str(file), "custom_load": False}
    try:
        with torch.random.fork_rng([]):
            model = timm.create_model(architecture, pretrained=True, pretrained_cfg_overlay=source, num_classes=0)
    except (RuntimeError, LookupError, SafetensorError):
        raise UserError(f"{file} is damaged, or does not hold the weights of a {architecture}.") from None
    return model.state_dict()


def convert_sync_batch_norm(layer: nn.Module) -> nn.Module:
    """Return the synchronized equivalent of a batch norm layer, with the same parameters and buffers.

    torch's converter drops the activation that timm keeps inside a `BatchNormAct2d`. Other layers do not need timm.
    """
    if any(base.__module__.startswith("timm.") for base in type(layer).__mro__):
        return _import_timm().layers.convert_sync_batchnorm(layer)
    return nn.SyncBatchNorm.convert_sync_batchnorm(layer)


class TimmFeatures(FusableModule):
    """Maps RGB images in [0, 1] to a timm model's feature maps, by level.

    A hierarchical model, such as a ConvNeXt or a Swin, has a feature map for each stride. A plain transformer, such
    as DINOv2, returns its last tokens as level 4, and is frozen.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, architecture: str) -> None:
        super().__init__()
        config = _get_pretrained_config(architecture)
        self.register_buffer("mean", torch.tensor(config.mean).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(config.std).view(1, -1, 1, 1))
        try:
            self.model, self.is_plain_transformer = _create_model(architecture, config.fixed_input_size)
            self.level_channels = self._probe_channels()
        except (RuntimeError, TypeError, AssertionError, AttributeError, ValueError) as error:
            raise UserError(
                f"timm's {architecture} does not support arbitrary input sizes ({error}). Choose another backbone."
            ) from None
        convert_depthwise_layers(self.model)
        self.requires_grad_(not self.is_plain_transformer)
        self.train()

    def forward(self, images: Tensor) -> dict[int, Tensor]:
        images = (images - _expand_along_rows(self.mean, images)) / _expand_along_rows(self.std, images)
        if self.is_plain_transformer:
            return {4: self._compute_tokens(images)}
        feature_maps = self.model(images)
        if getattr(self.model, "output_fmt", None) == "NHWC":
            feature_maps = [x.permute(0, 3, 1, 2) for x in feature_maps]
        levels = [stride.bit_length() - 1 for stride in self.model.feature_info.reduction()]
        return dict(zip(levels, feature_maps, strict=True))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.is_plain_transformer:
            self.model.eval()
        return self

    @torch.no_grad()
    def load_weights(self, weights: dict[str, Tensor], mean: list[float], std: list[float]) -> None:
        """Load the result of `read_weights`, and the normalization that those weights were trained with."""
        # For feature extraction, timm may wrap a model, and may rename `stages.0` to `stages_0`.
        source_tensors = {name.replace(".", "_"): tensor for name, tensor in weights.items()}
        for name, tensor in self.model.state_dict().items():
            unwrapped = name if name in weights else name.removeprefix("model.").removeprefix("body.")
            tensor.copy_(source_tensors[unwrapped.replace(".", "_")])
        self.mean.copy_(torch.tensor(mean).view_as(self.mean))
        self.std.copy_(torch.tensor(std).view_as(self.std))

    def fuse(self) -> None:
        """Fuse each convolution in `_FUSABLE_CHAINS` with its successor. Other blocks are unchanged."""
        for block in list(self.model.modules()):
            file = type(block).__module__.rpartition(".")[2]
            for name, successor_name in _FUSABLE_CHAINS.get(f"{file}.{type(block).__name__}", {}).items():
                _fuse_chain(block, name, successor_name)

    def freeze_general_layers(self) -> None:
        """Freeze the earliest layers and the large depthwise filters, whose gradients are the most expensive."""
        for weight in self._find_early_weights():
            weight.requires_grad_(False)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels and layer.kernel_size[0] > 3:
                layer.requires_grad_(False)

    def _find_early_weights(self) -> list[nn.Parameter]:
        """Return the weights that `_EARLY_LEVEL` depends on, found by autograd because stage names vary by model."""
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        if _EARLY_LEVEL not in self.level_channels:
            return []
        was_training = self.training
        with torch.enable_grad():
            early_map = self.eval()(self.mean.new_zeros(_PROBE_SHAPE))[_EARLY_LEVEL]
            self.train(was_training)
            if not early_map.requires_grad:
                return []
            gradients = torch.autograd.grad(early_map.sum(), weights, allow_unused=True)
        return [weight for weight, gradient in zip(weights, gradients, strict=True) if gradient is not None]

    def _compute_tokens(self, images: Tensor) -> Tensor:
        patch = self.model.patch_embed.patch_size[0]
        if patch != TOKEN_STRIDE:
            size = [side // TOKEN_STRIDE * patch for side in images.shape[2:]]
            images = functional.interpolate(images, size, mode="bilinear")
        return self.model.forward_intermediates(images, indices=1, norm=True, intermediates_only=True)[0]

    @torch.no_grad()
    def _probe_channels(self) -> dict[int, int]:
        """Return each level's channel count. This raises for a model that does not pad, or has a fixed input size."""
        feature_maps = self.eval()(torch.zeros(_PROBE_SHAPE))
        for level, x in feature_maps.items():
            if [side * 2**level for side in x.shape[2:]] != list(_PROBE_SHAPE[2:]):
                raise ValueError(f"its feature map of stride {2**level} does not cover the input")
        return {level: x.shape[1] for level, x in feature_maps.items()}


def _expand_along_rows(per_channel: Tensor, images: Tensor) -> Tensor:
    """Expand `per_channel` along a channels-last row. Broadcasting it is several times slower on a CPU."""
    if is_exporting() or images.stride(1) != 1:
        return per_channel
    return per_channel.expand(1, -1, 1, images.shape[3]).contiguous(memory_format=torch.channels_last)


def _fuse_chain(block: nn.Module, name: str, successor_name: str | None) -> None:
    conv = block.get_submodule(name)
    successor = block.get_submodule(successor_name) if successor_name else nn.Identity()
    if not isinstance(conv, nn.Conv2d) or type(conv) not in (nn.Conv2d, DepthwiseConv2d):
        return  # such as a subclass with dynamic padding
    if isinstance(successor, nn.BatchNorm2d):
        chain = ConvChain(conv, successor, getattr(successor, "act", nn.Identity()))  # timm keeps it inside the norm
    elif conv.bias is not None:
        chain = ConvChain(conv, nn.Identity(), successor)
    else:
        return
    chain.fuse()
    block.add_module(name, chain)
    if successor_name:
        block.add_module(successor_name, nn.Identity())


def _create_model(architecture: str, has_fixed_size: bool) -> tuple[Any, bool]:
    """Return a model that accepts any input size, and whether it is a plain transformer."""
    timm = _import_timm()
    if not has_fixed_size:
        return timm.create_model(architecture, features_only=True), False
    if architecture.startswith("swin"):
        return timm.create_model(architecture, features_only=True, strict_img_size=False), False
    return timm.create_model(architecture, num_classes=0, dynamic_img_size=True), True


def _get_pretrained_config(name: str) -> Any:
    timm = _import_timm()
    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError:  # a tag that the architecture does not have
        config = None
    if config is None:
        raise UserError(
            f"timm has no model {name!r}. Give a name from timm.list_pretrained(), such as convnext_atto.d2_in1k, or "
            "a directory that holds its config.json and model.safetensors."
        )
    return config


def _import_timm() -> Any:
    """Import timm lazily, because it takes a second and only these backbones need it."""
    try:
        import timm
    except ModuleNotFoundError:
        raise UserError("This model's backbone needs timm, which is not installed. Run `pip install timm`.") from None
    return timm
