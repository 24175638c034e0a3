"""The SAM 2 adapter, on a tiny randomly initialized model."""

import shutil
from pathlib import Path

import huggingface_hub as hub
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from sa_yolo.core.errors import UserError
from sa_yolo.segmentation import sam
from sa_yolo.segmentation.segmenter import DEFAULT_MODEL, Prompt, SamLoader
from tests.segmentation.support import write_tiny_sam


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_tiny_sam(tmp_path_factory.mktemp("sam"))


def test_prompts_match_those_of_transformers(weights):
    segmenter = SamLoader(str(weights), "cpu").load_segmenter()
    embedding = segmenter.encode_image(np.random.default_rng(0).integers(255, size=(90, 70, 3), dtype=np.uint8))
    box = (0.1, 0.2, 0.6, 0.9)
    with torch.inference_mode():
        boxes = torch.tensor([[box]]) * sam.INPUT_SIZE - 0.5
        expected = segmenter._model(image_embeddings=embedding, input_boxes=boxes, multimask_output=False).pred_masks
    logits = segmenter.predict_logits(embedding, Prompt(box))
    np.testing.assert_array_equal(logits, expected[0, 0, 0] + sam._BOX_LOGIT_OFFSET)
    refined = [segmenter.predict_logits(embedding, Prompt(box, ((0.3, 0.4, label),))) for label in (True, False)]
    assert not np.array_equal(*refined)
    assert segmenter.predict_logits(embedding, Prompt(None, ((0.3, 0.4, True),))).shape == logits.shape


def test_cached_model_loads_without_request_or_kernels(weights, monkeypatch):
    repository = Path("hub", f"models--{DEFAULT_MODEL.replace('/', '--')}")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
    monkeypatch.setattr(hub, "hf_hub_download", lambda *_, **__: pytest.fail("the network was used"))
    assert SamLoader().find_directory() is None
    shutil.copytree(weights, repository / "snapshots/1")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("1")
    kernel_requests = []
    monkeypatch.setattr(sam.Sam2Model, "set_use_kernels", lambda _, value, *__: kernel_requests.append(value))
    SamLoader().load_segmenter()
    assert kernel_requests == [False]


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda path: path.rename(path.with_name("pytorch_model.bin")), id="pickle"),
        pytest.param(lambda path: path.write_bytes(path.read_bytes()[:5000]), id="truncated"),
        pytest.param(lambda path: save_file({"other": torch.zeros(1)}, path), id="other-weights"),
        pytest.param(lambda path: path.with_name("config.json").write_text('{"model_type": "bert"}'), id="other-model"),
        pytest.param(lambda path: path.with_name("config.json").write_text("{"), id="invalid-config"),
    ],
)
def test_invalid_directory_is_user_error(weights, damage):
    damage(Path(shutil.copytree(weights, "copy"), "model.safetensors"))
    with pytest.raises(UserError, match="--sam"):
        SamLoader("copy").load_segmenter()
