"""SAM 2.1 (https://arxiv.org/abs/2408.00714), through transformers."""

import threading
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import Sam2Config, Sam2Model
from transformers.utils import logging as transformers_logging

from sa_yolo.core.errors import UserError
from sa_yolo.segmentation.segmenter import Prompt
from sa_yolo.system.hardware import resolve_device

INPUT_SIZE = 512  # half of the published 1024: a fifth of the cost, while cropping supplies the detail
_FEATURE_STRIDES = (4, 8, 16)
_MEAN = (0.485, 0.456, 0.406)
_STD = (0.229, 0.224, 0.225)
_BOX_LOGIT_OFFSET = 1.0  # at a threshold of 0, masks stop short of a stain's faint edge and understate its area
_BOX_CORNER_LABELS = (2, 3)  # SAM 2 encodes a box as two points with these labels


class SamSegmenter:
    """A `Segmenter`. A prompt pauses a concurrent `encode_image`, so that it has every core.

    Args:
        directory: Contains config.json and model.safetensors.
        device: auto, cpu, or a GPU such as cuda:0.
    """

    def __init__(self, directory: Path, device: str = "auto") -> None:
        self._device = resolve_device(device)
        self._model = _load_model(directory).to(self._device)
        self._decoder_lock = threading.Lock()
        for module in self._model.vision_encoder.modules():
            if isinstance(module, nn.Linear):
                module.register_forward_pre_hook(self._wait_for_decoder)

    @torch.inference_mode()
    def encode_image(self, pixels: np.ndarray) -> list[Tensor]:
        interpolation = cv2.INTER_AREA if min(pixels.shape[:2]) > INPUT_SIZE else cv2.INTER_LINEAR
        resized = cv2.resize(pixels, (INPUT_SIZE, INPUT_SIZE), interpolation=interpolation)
        inputs = torch.from_numpy((resized / 255 - _MEAN) / _STD).float().permute(2, 0, 1)[None]
        features = self._model.get_image_embeddings(inputs.to(self._device))
        return [feature.contiguous(memory_format=torch.channels_last) for feature in features]

    @torch.inference_mode()
    def predict_logits(self, embedding: list[Tensor], prompt: Prompt) -> np.ndarray:
        corners = np.column_stack([np.reshape(prompt.box, (2, 2)), _BOX_CORNER_LABELS]) if prompt.box else ()
        points = torch.from_numpy(np.array([*corners, *prompt.points], np.float32)).to(self._device)[None, None]
        with self._decoder_lock:
            output = self._model(
                image_embeddings=embedding,
                input_points=points[..., :2] * INPUT_SIZE - 0.5,  # pixel indices
                input_labels=points[..., 2].long(),
                multimask_output=points.shape[2] == 1,  # a single point is ambiguous
            )
        logits = output.pred_masks[0, 0, output.iou_scores.argmax()].cpu().numpy()
        return logits + _BOX_LOGIT_OFFSET if prompt.box else logits

    def _wait_for_decoder(self, *_: object) -> None:
        with self._decoder_lock:
            pass


def _load_model(directory: Path) -> Sam2Model:
    transformers_logging.disable_progress_bar()
    transformers_logging.set_verbosity_error()  # it warns that the published weights also contain the video model
    error = UserError(f"{directory} does not contain a valid SAM 2 model. Download it again, or choose another --sam.")
    try:
        values, _ = Sam2Config.get_config_dict(directory)
        if values.get("model_type") not in ("sam2", "sam2_video"):
            raise error
        config: Any = Sam2Config.from_dict(values)
        config.prompt_encoder_config.image_size = INPUT_SIZE
        config.vision_config.backbone_feature_sizes = [[INPUT_SIZE // stride] * 2 for stride in _FEATURE_STRIDES]
        # By default transformers fetches kernels, which are code, from the Hub.
        loaded: Any = Sam2Model.from_pretrained(
            directory, config=config, use_kernels=False, use_safetensors=True, output_loading_info=True
        )
    except (OSError, RuntimeError, SafetensorError):
        raise error from None
    model, loading_info = loaded
    if loading_info["missing_keys"]:
        raise error
    return model.float()
