"""Validation through CUDA graphs against eager validation."""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image

import sa_yolo
from sa_yolo.config.settings import ModelSettings
from sa_yolo.core.metadata import ModelMetadata
from sa_yolo.data.loading.dataset import DetectionBatch
from sa_yolo.evaluation.metrics import MIN_EVALUATION_SCORE
from sa_yolo.inference.predictor import Predictor
from sa_yolo.losses.ignored_regions import PADDING_LABEL
from sa_yolo.models.checkpoint import read_checkpoint
from sa_yolo.models.detection_model import calibrate_batch_norm
from sa_yolo.torch_inference.self_test_suite import measure_mismatch
from sa_yolo.training.data_setup import resolve_data
from sa_yolo.training.evaluator import SplitEvaluator
from tests.inference.engines import DEVICE, create_runtime, graph_device  # noqa: F401
from tests.models.untrained import save_untrained_model
from tests.support import draw_stain_scene

pytestmark = pytest.mark.usefixtures("graph_device")
BATCH_SIZE = 3  # the split has four images, so its last batch is partial


def scale_images(images):
    return images.float() / 255


def create_batches(data):
    val_images = data.get_images("val")
    batches = []
    for indices in torch.arange(len(val_images)).split(BATCH_SIZE):
        images, boxes, labels = [], torch.zeros(len(indices), 9, 4), torch.full((len(indices), 9), PADDING_LABEL)
        for row, image in enumerate(val_images[index] for index in indices):
            letterbox, count = data.build_letterbox(image), len(image.instances)
            images.append(torch.from_numpy(letterbox.create_input(data.cache.load_image(image))))
            boxes[row, :count] = torch.from_numpy(letterbox.map_to_input(image.instances.boxes))
            labels[row, :count] = torch.from_numpy(image.instances.labels)
        tensors = (torch.stack(images).permute(0, 3, 1, 2), boxes, labels, indices)
        batches.append(DetectionBatch(*(tensor.to(DEVICE) for tensor in tensors)))
    return batches


def create_evaluators(scenes, uses_tta=False, tile_size=None, masks=False):
    """Return an eager evaluator and one with graphs, on one network, and the split's batches."""
    source = sa_yolo.DetectionData(scenes, image_size=64, batch_size=BATCH_SIZE, tile_size=tile_size).source
    data = resolve_data(source, "fit")
    network = sa_yolo.build_model("sa-yolo11n", len(data.class_names), masks=masks).to(DEVICE)
    settings = ModelSettings(second_look=uses_tta, cuda_graphs=False)
    eager, graphed = (SplitEvaluator(network, scale_images, data, settings, DEVICE, "32-true") for _ in range(2))
    graphed.uses_graphs = True
    return eager, graphed, create_batches(data)


def evaluate_epoch(evaluator, batches, is_fitting, uses_autocast=False):
    """Change the weights between `start` and `add`, and before `finish`, as Lightning's callbacks do."""
    weights = [weight for weight in evaluator.network.parameters() if weight.requires_grad]
    with torch.no_grad():
        torch._foreach_mul_(weights, -1)
        evaluator.start(
            "val", ModelMetadata(evaluator.network.spec.as_dict(), evaluator.data.class_names, 64), is_fitting
        )
        torch._foreach_mul_(weights, -1)
        with torch.inference_mode(not is_fitting), torch.no_grad():
            for batch in batches:
                with torch.autocast(DEVICE.type, torch.bfloat16, uses_autocast):
                    evaluator.add(batch)
        torch._foreach_mul_(weights, -1)
        result = evaluator.finish(1)
        torch._foreach_mul_(weights, -1)
    return result


def test_graph_and_eager_evaluation_give_same_masks(scenes):
    eager, graphed, batches = create_evaluators(scenes, masks=True)
    calibrate_batch_norm(eager.network, scale_images(batches[0].images))
    eager.network.eval()
    expected, actual = (
        evaluate_epoch(evaluator, batches, is_fitting=False).evaluation.detections[0] for evaluator in (eager, graphed)
    )
    assert expected.has_polygons.any()
    torch.testing.assert_close(actual.area_px, expected.area_px, rtol=0.01, atol=0.1, equal_nan=True)


@pytest.mark.parametrize(
    ("uses_tta", "tile_size", "is_fitting", "uses_autocast"),
    [(False, None, True, True), (True, None, True, False), (False, 192, True, False), (True, None, False, False)],
)
def test_graphs_follow_the_weights_across_epochs(scenes, uses_tta, tile_size, is_fitting, uses_autocast):
    eager, graphed, batches = create_evaluators(scenes, uses_tta, tile_size)
    network = eager.network
    losses = set()
    for _ in range(3 if is_fitting else 1):  # warm-up, capture and replay
        with torch.no_grad():
            for weight in network.backbone.parameters():
                weight.mul_(1 + 0.2 * torch.randn_like(weight))
        calibrate_batch_norm(network, scale_images(torch.cat([batch.images for batch in batches])))
        network.eval()
        expected, actual = (evaluate_epoch(side, batches, is_fitting, uses_autocast) for side in (eager, graphed))
        assert actual.indices == expected.indices == [0, 1, 2, 3]
        assert actual.metrics["val/loss"] == pytest.approx(expected.metrics["val/loss"], rel=2e-3)
        assert max(map(measure_mismatch, expected.evaluation.detections, actual.evaluation.detections)) < 0.15
        assert len(graphed.single_pass_thresholds) == uses_tta * len(graphed.data.class_names)
        losses.add(round(actual.metrics["val/loss"], 3))
    if is_fitting:
        assert len(losses) == 3
        assert len(graphed._runner.graphs.runner.graphs) == len(batches)


@pytest.mark.parametrize(("width", "tile_size"), [(576, 320), (480, 1000)], ids=["several tiles", "one tile"])
def test_tiled_evaluation_gives_the_detections_of_predict(width, tile_size):
    """A JPEG that is decoded at another scale has other pixels."""
    image_path, label_path = Path("set/images/test/a.jpg"), Path("set/labels/test/a.txt")
    for path in (image_path, label_path):
        path.parent.mkdir(parents=True)
    Image.fromarray(draw_stain_scene()[0]).resize((width, 384)).save(image_path)
    label_path.write_text("0 0.5 0.5 0.2 0.2\n")
    Path("set/data.yaml").write_text("test: images/test\nnames: [a, b]\n")
    checkpoint = save_untrained_model("yolo11n")
    settings = {"tile_size": tile_size, "cuda_graphs": False, "trainer": {"precision": 32}}
    sa_yolo.evaluate(checkpoint, "set", out="scores", verbose=False, **settings)
    scores = sorted(row["score"] for row in json.loads(Path("scores/coco_results.json").read_text()))

    runtime = create_runtime(read_checkpoint(checkpoint), cuda_graphs=False)
    predictor = Predictor(runtime.engine, 8, MIN_EVALUATION_SCORE, tile_size)
    view = predictor.prepare_file(runtime.metadata.create_letterbox(width, 384), image_path)
    assert max(view.pixels.shape) >= runtime.metadata.image_size
    (expected,) = predictor([view])
    assert scores == pytest.approx(sorted(expected.scores), abs=1e-4)
