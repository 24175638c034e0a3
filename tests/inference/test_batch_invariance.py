"""For mixed image sizes and orientations, a batch gives the detections that its images give one at a time."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml

from sa_yolo.config.model_spec import DEFAULT_ARCH
from sa_yolo.core.letterbox import Letterbox
from sa_yolo.export import exporter
from sa_yolo.inference.detector import Detector
from sa_yolo.inference.runtimes import open_runtime
from sa_yolo.inference.runtimes.exported import OpenVinoRuntime
from sa_yolo.inference.tta import upscale_letterbox
from sa_yolo.models.checkpoint import read_checkpoint
from sa_yolo.torch_inference.self_test_suite import measure_mismatch
from tests.inference.engines import create_runtime, graph_device  # noqa: F401
from tests.models.untrained import save_untrained_model
from tests.support import draw_stain_scene

pytestmark = pytest.mark.filterwarnings("ignore:An image reached the cap")
IMAGE_SIZE = 64
TILE_SIZE = 112
MAX_MISMATCH = 0.15  # random weights give nearly tied scores, which rounding reorders in NMS
# They share an input size at IMAGE_SIZE, but not an upscaled one.
TTA_SENSITIVE_SIZES = [(150, 100), (150, 103)]


def list_recipe_models():
    """Return one parameter for each distinct architecture and backbone in configs/, named by its recipes."""
    recipes = {}
    for path in sorted((Path(__file__).parents[2] / "configs").glob("*.yaml")):
        model = yaml.safe_load(path.read_text()).get("model", {})
        recipes.setdefault((model.get("arch", DEFAULT_ARCH), model.get("backbone", "own")), []).append(path.stem)
    return {"+".join(names): model for model, names in recipes.items()}


RECIPE_MODELS = list_recipe_models()


def create_checkpoint(recipe):
    arch, backbone = RECIPE_MODELS[recipe]
    return read_checkpoint(save_untrained_model(arch, backbone=backbone))


def create_images(seed):
    rng = np.random.default_rng(seed)
    width, height = sorted(rng.integers(50, 140, 2).tolist())
    sizes = [*TTA_SENSITIVE_SIZES, (width, height), (height, width), rng.integers(20, 96, 2).tolist()]
    return [cv2.resize(draw_stain_scene(int(index))[0], sizes[index]) for index in rng.permutation(len(sizes))]


def get_seed(recipe):
    return list(RECIPE_MODELS).index(recipe)


def open_export(path):
    runtime = open_runtime(path)
    if isinstance(runtime, OpenVinoRuntime):  # its bfloat16 rounding differs between batch shapes
        runtime._core.set_property("CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return runtime


def assert_batch_invariance(runtime, seed):
    images = create_images(seed)
    for uses_tta in (False, True):
        runtime.metadata = replace(runtime.metadata, image_size=IMAGE_SIZE, second_look=uses_tta)
        for tile_size in (None, TILE_SIZE):
            predict = partial(Detector(runtime).predict, conf=0.001, tile_size=tile_size)
            singles = [next(predict(image, batch_size=1)) for image in images]
            mismatches = list(map(measure_mismatch, singles, predict(images, batch_size=4)))
            assert len(mismatches) == len(images)
            assert max(mismatches) < MAX_MISMATCH, (uses_tta, tile_size, mismatches)
    # The comparison must be able to tell two images of one size apart.
    assert measure_mismatch(singles[0], next(predict(images[0][::-1]))) > 2 * MAX_MISMATCH


def test_sizes_cover_differing_upscaled_inputs():
    letterboxes = [Letterbox(*size, IMAGE_SIZE, "tight") for size in TTA_SENSITIVE_SIZES]
    assert len({letterbox.input_size for letterbox in letterboxes}) == 1
    assert len({upscale_letterbox(letterbox).input_size for letterbox in letterboxes}) == 2


@pytest.mark.parametrize("recipe", RECIPE_MODELS)
@pytest.mark.parametrize("cuda_graphs", [False, True], ids=["host", "device"])
def test_torch_is_batch_invariant(recipe, cuda_graphs, graph_device):  # noqa: F811
    assert_batch_invariance(create_runtime(create_checkpoint(recipe), cuda_graphs), get_seed(recipe))


@pytest.mark.parametrize("export_format", ["onnx", "openvino"])
def test_trained_exports_are_batch_invariant(export_format, exports):
    assert_batch_invariance(open_export(exports[export_format]), seed=0)


@pytest.mark.thorough
@pytest.mark.parametrize("recipe", RECIPE_MODELS)
def test_recipe_exports_are_batch_invariant(recipe, monkeypatch):
    """Tracing a network takes ten seconds or more, so both formats share one trace."""
    checkpoint = create_checkpoint(recipe)
    graph = exporter.convert_to_onnx(checkpoint, 2)  # a fixed batch size, to which partial batches are padded
    monkeypatch.setattr(exporter, "convert_to_onnx", lambda *_: graph)
    for path in (Path("model.xml"), Path("model.onnx")):
        exporter.write_model(checkpoint, path, 2, [])
        assert_batch_invariance(open_export(path), get_seed(recipe))
