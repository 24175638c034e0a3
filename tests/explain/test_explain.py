from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sa_yolo.explain import Explainer
from tests.models.untrained import save_untrained_model
from tests.support import draw_stain_scene, run_cli, run_failing_cli, write_video


@pytest.fixture(scope="module")
def explainer(trained):
    return Explainer(trained / "best.ckpt")


def find_peak(explanation, width):
    row, column = np.unravel_index(explanation.heat.argmax(), explanation.heat.shape)
    return (np.array([column, row]) + 0.5) * width / explanation.heat.shape[1]


def contains_point(box, point):
    return (box[:2] <= point).all() and (point <= box[2:]).all()


def test_heatmap_peaks_on_object_in_padded_image(explainer):
    pixels, box = draw_stain_scene()
    explanation = explainer.explain(pixels[40:])
    assert (explanation.heat.shape, explanation.heat.max(), explanation.is_guess) == ((108, 128), 1, False)
    assert contains_point(box - [0, 40, 0, 40], find_peak(explanation, 256))


def test_heatmap_isolates_selected_box(explainer):
    pixels, box = draw_stain_scene()
    start = int(np.clip((box[0] + box[2]) / 2 - 64, 0, 128))
    repeated_pixels = np.tile(pixels[:, start : start + 128], (1, 2, 1))
    first, second = (explainer.explain(repeated_pixels, box=number, conf=0.01) for number in (1, 2))
    assert all(contains_point(item.targets.boxes[0], find_peak(item, 256)) for item in (first, second))
    assert (find_peak(first, 256)[0] < 128) != (find_peak(second, 256)[0] < 128)
    pooled = explainer.explain(repeated_pixels, box=1, conf=0.01, method="pooled")
    left, top, right, bottom = (second.targets.boxes[0] / 2).astype(int)
    assert pooled.heat[top:bottom, left:right].max() > 3 * first.heat[top:bottom, left:right].max()


@pytest.mark.parametrize("box", [None, 1])
def test_tiled_model_explains_tile_around_detection(explainer, monkeypatch, box):
    monkeypatch.setattr(explainer, "card", replace(explainer.card, tile_size=256))
    image = np.full((600, 900, 3), 150, np.uint8)
    image[300:556, 500:756] = draw_stain_scene()[0]
    explanation = explainer.explain(image, box=box)
    assert (explanation.photo.shape, explanation.is_guess) == ((256, 256, 3), False)
    assert any(contains_point(item, (128, 128)) for item in explanation.targets.boxes)
    assert any(contains_point(item, find_peak(explanation, 256)) for item in explanation.targets.boxes)


def test_triton_backend_gives_same_heatmap(explainer, trained):
    fused, layers = Explainer(trained / "best.ckpt", backend="triton"), ["backbone.stages.p3"]
    actual, expected = (variant.explain(draw_stain_scene()[0], layers).heat for variant in (explainer, fused))
    assert actual.max() == 1
    np.testing.assert_allclose(actual, expected, atol=0.01)


@pytest.mark.parametrize("arch", ["sa-yolov5n-p2-asff-edam", "yolov8n", "ssd", "faster-rcnn"])
def test_explain_supports_each_family(arch):
    explainer, pixels = Explainer(save_untrained_model(arch)), draw_stain_scene()[0][:128]
    for layers in ([], list(explainer.layers())[2:5]):
        explanation = explainer.explain(pixels, layers, "b", conf=1)
        assert (explanation.is_guess, explanation.targets.labels.tolist()) == (True, [1])
        assert (explanation.heat.shape, explanation.heat.max()) == ((32, 64), 1)


def test_explain_command_skips_unreadable_image(capsys):
    Path("images").mkdir()
    Image.fromarray(draw_stain_scene()[0]).save("images/a.1.jpg")
    Path("images/bad.jpg").write_text("no")
    errors = run_failing_cli(capsys, "explain", save_untrained_model("sa-yolo11n-p2-asff-edam"), "images", "--out=out")
    assert "bad.jpg" in errors
    assert errors.count("float32, SimAMWS in") == 1
    widths = {path.name: Image.open(path).width // 640 for path in Path("out/explanations").iterdir()}
    assert widths == {"a.1.gradcam.png": 2, "a.1.simamws.png": 4, "a.1.features.png": 3}


def test_invalid_arguments_raise_error_with_remedy(trained, exports, capsys):
    Image.fromarray(draw_stain_scene()[0]).save("a.jpg")
    write_video("a.mp4", [draw_stain_scene()[0]])
    model = trained / "best.ckpt"
    assert "Is it neck.attention.p3?" in run_failing_cli(capsys, "explain", model, "a.jpg", "--layer=neck.atention.p3")
    assert "oil stain" in run_failing_cli(capsys, "explain", model, "a.jpg", "--class=rust")
    assert "no box 99" in run_failing_cli(capsys, "explain", model, "a.jpg", "--box=99")
    assert "takes images" in run_failing_cli(capsys, "explain", model, "a.mp4")
    assert "no gradients" in run_failing_cli(capsys, "explain", exports["onnx"], "a.jpg")
    run_cli("explain", model, "--list-layers")
    assert "64 x 16 x 16" in capsys.readouterr().out
