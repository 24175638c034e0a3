"""The device engine against the host engine."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import sa_yolo
from sa_yolo.config.model_spec import ModelSpec
from sa_yolo.core.errors import UserError
from sa_yolo.core.letterbox import Letterbox
from sa_yolo.core.metadata import ModelMetadata
from sa_yolo.inference import pipeline, tta
from sa_yolo.inference.detector import Detector
from sa_yolo.inference.engine import HostEngine
from sa_yolo.inference.jpeg import decode_without_gil
from sa_yolo.inference.predictor import Predictor
from sa_yolo.io.images import decode_image
from sa_yolo.models.checkpoint import read_checkpoint
from sa_yolo.system import self_test
from sa_yolo.torch_inference import engine as engine_module
from sa_yolo.torch_inference import selection, self_test_suite
from sa_yolo.torch_inference.engine import DeviceEngine
from sa_yolo.torch_inference.graphs import SharedGraphRunner
from sa_yolo.torch_inference.resize import apply_letterbox, compute_tta_taps, resample_bilinear
from tests.inference.engines import DEVICE, create_runtime, graph_device  # noqa: F401
from tests.models.untrained import save_untrained_model

pytestmark = [pytest.mark.usefixtures("graph_device"), pytest.mark.filterwarnings("ignore:An image reached the cap")]
sides = st.integers(1, 400)


def create_noise(width, height, seed=0):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


def run_pixel_network(inputs):
    """A box and two scores for each 4x4 block, in arithmetic that is exact for any batch on any device."""
    blocks = inputs[:, ::4, ::4].float()
    rows, columns = (4 * torch.arange(size, device=inputs.device) for size in blocks.shape[1:3])
    corners = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), 2).expand(len(inputs), -1, -1, -1)
    boxes = torch.cat([corners, corners + 4 + blocks[..., 2:] / 16], 3)
    return boxes.flatten(1, 2), (blocks[..., :2] / 256).flatten(1, 2)


def run_pixel_network_on_host(inputs):
    return tuple(output.numpy() for output in run_pixel_network(torch.from_numpy(inputs)))


class PixelRuntime:
    batch_size = 4
    overlaps_batches = True
    metadata = ModelMetadata({}, ["a", "b"], 64, padding="tight")

    def __init__(self, engine):
        self.engine = engine


def assert_same_detections(actual, expected):
    assert sum(map(len, expected)) > 0
    for actual_image, expected_image in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_image.to_table(), expected_image.to_table())


@given(sides, sides, st.sampled_from([64, 96, 160]), st.sampled_from(["tight", "square"]))
def test_letterbox_matches_opencv(width, height, size, padding):
    letterbox, image = Letterbox(width, height, size, padding), create_noise(width, height)
    actual = apply_letterbox(torch.from_numpy(image)[None].to(DEVICE), letterbox)[0].cpu().numpy()
    differences = np.abs(actual.astype(int) - letterbox.create_input(image))
    assert differences.max() <= (max(width, height) >= 2 * size)


@given(sides, sides, st.sampled_from([64, 96, 160, 416]), st.sampled_from(["tight", "square"]))
def test_tta_input_equals_opencv(width, height, size, padding):
    letterbox = Letterbox(width, height, size, padding)
    inputs = letterbox.create_input(create_noise(*letterbox.scaled_size))
    expected = tta.create_tta_input(letterbox, inputs)
    tensors = (torch.from_numpy(array)[None].to(DEVICE) for array in (inputs, compute_tta_taps(letterbox)))
    np.testing.assert_array_equal(resample_bilinear(*tensors, expected.shape[1])[0].cpu().numpy(), expected)


@pytest.mark.parametrize("uses_tta", [False, True])
@pytest.mark.parametrize("tile_size", [None, 64, 80])
def test_device_engine_matches_host_engine(uses_tta, tile_size):
    sizes = [(256, 128), (120, 80), (120, 83), (80, 120), (40, 30), (127, 127), (256, 256)]
    host = Predictor(run_pixel_network_on_host, 3, np.array([0.9, 0.6]), tile_size, 20, uses_tta=uses_tta)
    device = replace(host, network=DeviceEngine(run_pixel_network, DEVICE))
    for seed in range(3):  # warm-up, capture and replay
        prepared_images = [
            host.prepare_array(Letterbox(*size, 64, "tight"), create_noise(*size, seed)) for size in sizes
        ]
        assert_same_detections(device(prepared_images), host(prepared_images))


def run_pixel_mask_network(inputs):
    blocks = (inputs[:, ::4, ::4].float() - 127.5) / 32
    return *run_pixel_network(inputs), blocks.flatten(1, 2).flip(2), blocks


@pytest.mark.parametrize(("uses_tta", "tile_size"), [(False, None), (True, None), (True, 64)])
def test_device_engine_masks_match_host_engine(uses_tta, tile_size):
    def run_on_host(inputs):
        return tuple(output.numpy() for output in run_pixel_mask_network(torch.from_numpy(inputs)))

    host = Predictor(run_on_host, 4, 0.2, tile_size, 5, uses_tta=uses_tta)
    device = replace(host, network=DeviceEngine(run_pixel_mask_network, DEVICE))
    for seed in range(3):  # warm-up, capture and replay, with a padded batch
        prepared_images = [
            host.prepare_array(Letterbox(256, 128, 64, "tight"), create_noise(256, 128, 3 * seed + index))
            for index in range(1 if tile_size else 3)
        ]
        for actual, expected in zip(device(prepared_images), host(prepared_images), strict=True):
            assert expected.has_polygons.any()
            np.testing.assert_allclose(actual.area_px, expected.area_px, 0.01)


def test_download_survives_graph_output_overwrite():
    engine = DeviceEngine(run_pixel_network, DEVICE)
    initial_row_count = engine.downloader.row_count
    cases = [(create_noise(128, 128, seed), score) for seed, score in enumerate([0.99, 0.95, 0.0, 0.5, 1.0])]
    pending = [engine.submit(engine.upload_batch([image]), score, 1) for image, score in cases]
    counts = []
    for (image, min_score), wait in zip(cases, pending, strict=True):
        ((boxes, scores),) = wait()
        all_boxes, all_scores = (output[0] for output in run_pixel_network_on_host(image[None]))
        is_expected = (all_scores >= min_score).any(1)
        np.testing.assert_array_equal(boxes, all_boxes[is_expected])
        np.testing.assert_array_equal(scores, all_scores[is_expected])
        counts.append(len(boxes))
    assert 0 == counts[4] < counts[1] < initial_row_count < counts[3] < counts[2] == 1024
    assert engine.downloader.row_count > 1024


def test_varied_inputs_share_graphs():
    engine = DeviceEngine(run_pixel_network, DEVICE)
    rng = np.random.default_rng(0)
    for _ in range(25):
        width, height = rng.integers(64, 300, 2).tolist()
        predictor = Predictor(engine, 16, rng.uniform(0.95, 1), 64, 3, uses_tta=True)
        predictor([predictor.prepare_array(Letterbox(width, height, 64), create_noise(width, height))])
    assert 2 <= len(engine.graphs.runner.graphs) <= 2 * len([1, 2, 4, 8, 16])


def test_warm_up_shares_thread_with_capture():
    """cuDNN's handles and plans are thread-local, and cannot be created during a capture."""
    threads = set()

    def run_network(inputs):
        threads.add(threading.current_thread())
        return run_pixel_network(inputs)

    predictor = Predictor(DeviceEngine(run_network, DEVICE), 1, 0.9)
    prepared_images = [predictor.prepare_array(Letterbox(64, 64, 64), create_noise(64, 64, seed)) for seed in range(12)]

    def detect(index):
        with torch.inference_mode(index % 2 == 1):
            return predictor([prepared_images[index]])[0]

    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(detect, range(len(prepared_images))))
    assert_same_detections(actual, replace(predictor, network=run_pixel_network_on_host)(prepared_images))
    assert len(threads) == 1


@pytest.mark.parametrize("max_pixels", [10**9, 1])
def test_tiled_files_keep_order_around_damaged_file(monkeypatch, max_pixels):
    monkeypatch.setattr(pipeline, "_MAX_CONCURRENT_PIXELS", max_pixels)
    paths = [f"{index}.jpg" for index in range(7)]
    for index, path in enumerate(paths):
        Image.fromarray(create_noise(128, 256 - 128 * (index % 2), index)).save(path)
    Path(paths[3]).write_bytes(Path(paths[3]).read_bytes()[:3000])
    results, errors = [], []
    for engine in (DeviceEngine(run_pixel_network, DEVICE), HostEngine(run_pixel_network_on_host)):
        detector = Detector(PixelRuntime(engine))
        results.append(list(detector.predict(paths, 0.8, tile=True, on_error=lambda *error: errors.append(error))))
    assert_same_detections(*results)
    assert [result.path for result in results[0]] == paths[:3] + paths[4:]
    assert errors[0] == errors[1]


@pytest.mark.parametrize("subsampling", [0, 1, 2])
@pytest.mark.parametrize(
    ("mode", "orientation", "long_side"), [("RGB", 1, 201), ("RGB", 6, 201), ("CMYK", 1, 201), ("RGB", 1, 50)]
)
def test_jpeg_decoders_agree(subsampling, mode, orientation, long_side):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(create_noise(201, 133)).convert(mode).save("a.jpg", subsampling=subsampling, exif=exif)
    np.testing.assert_array_equal(decode_without_gil("a.jpg", long_side), decode_image("a.jpg", long_side))


@pytest.mark.parametrize("arch", ["sa-yolo11n", "yolov5s-p2-asff-edam"])
def test_network_replays_on_new_images(arch):
    checkpoint = read_checkpoint(save_untrained_model(arch))
    host, device = (Detector(create_runtime(checkpoint, cuda_graphs)) for cuda_graphs in (False, True))
    for seed in range(3):
        image = cv2.resize(create_noise(8, 8, seed), (64, 64))
        assert self_test_suite.measure_mismatch(*host.predict(image, 0.001), *device.predict(image, 0.001)) < 0.05
    assert len(device.runtime.engine.graphs.runner.graphs) == 1


@pytest.mark.parametrize("is_broken", [False, True])
def test_suite_detects_wrong_tta_input(monkeypatch, is_broken):
    if is_broken:
        monkeypatch.setattr(engine_module, "resample_bilinear", lambda *args: resample_bilinear(*args).flip(2))
    measurement, validation = self_test_suite.measure_paths(DEVICE, ModelSpec.named("sa-yolo11n").as_dict(), 64)
    assert (measurement.error > measurement.tolerance) == is_broken
    assert min(measurement.baseline_seconds, measurement.fast_seconds) > 0
    assert validation.error <= validation.tolerance


@pytest.mark.parametrize("is_broken", [False, True])
def test_suite_detects_wrong_prototypes(monkeypatch, is_broken):
    if is_broken:
        start_download = engine_module.CandidateDownloader.start_download
        monkeypatch.setattr(
            engine_module.CandidateDownloader,
            "start_download",
            lambda self, table, input_count, prototypes: start_download(self, table, input_count, prototypes.flip(2)),
        )
    spec = replace(ModelSpec.named("yolo11n"), masks=True)
    measurements = self_test_suite.measure_paths(DEVICE, spec.as_dict(), 64)
    measurement = next(measurements)
    assert (measurement.error > measurement.tolerance) == is_broken
    assert is_broken or all(validation.error <= validation.tolerance for validation in measurements)


def test_suite_detects_stale_validation_loss(monkeypatch):
    first_batches = {}
    run = SharedGraphRunner.run
    monkeypatch.setattr(SharedGraphRunner, "run", lambda self, *batch: run(self, *first_batches.setdefault(0, batch)))
    measurement = self_test_suite._measure_validation(sa_yolo.build_model("yolo11n", 2), DEVICE, torch.float32, 64)
    assert measurement.error > measurement.tolerance


@pytest.mark.parametrize(("includes_loss", "expected"), [(False, True), (True, False)])
def test_failed_validation_graph_leaves_prediction_enabled(monkeypatch, includes_loss, expected):
    monkeypatch.setattr(self_test, "get_enabled_paths", lambda *_: {selection.GRAPH_PATH})
    spec = ModelSpec.named("yolo11n")
    assert selection.should_use_cuda_graphs("auto", spec, torch.device("cuda"), includes_loss) is expected


@pytest.mark.parametrize(
    ("cuda_graphs", "arch", "device", "passes", "expected", "expected_test_count"),
    [
        ("auto", "sa-yolo11n", "cuda", True, True, 1),
        ("auto", "sa-yolo11n", "cuda", False, False, 1),
        ("auto", "sa-yolo11n", "cpu", True, False, 0),
        ("auto", "ssd", "cuda", True, False, 0),
        (True, "sa-yolo11n", "cuda", False, True, 0),
        (False, "sa-yolo11n", "cuda", True, False, 0),
    ],
)
def test_only_auto_runs_self_test(monkeypatch, cuda_graphs, arch, device, passes, expected, expected_test_count):
    calls = []

    def get_enabled_paths(suite, *arguments):
        calls.append(arguments)
        return set(suite.paths if passes else ())

    monkeypatch.setattr(self_test, "get_enabled_paths", get_enabled_paths)
    assert selection.should_use_cuda_graphs(cuda_graphs, ModelSpec.named(arch), torch.device(device)) is expected
    assert len(calls) == expected_test_count


@pytest.mark.parametrize("includes_loss", [False, True])
def test_auto_skips_self_test_for_process_local_registration(monkeypatch, caplog, includes_loss):
    monkeypatch.setattr(ModelSpec, "find_subprocess_obstacle", lambda _: "it is registered locally")
    monkeypatch.setattr(self_test, "get_enabled_paths", lambda *_: pytest.fail("the self-test ran"))
    spec = ModelSpec.named("yolo11n")
    assert selection.should_use_cuda_graphs("auto", spec, torch.device("cuda"), includes_loss) is False
    expected = f"The {selection.GRAPH_PATH} is off: it is registered locally."
    assert caplog.messages == ([] if includes_loss else [expected])


def test_cuda_graphs_rejects_unsupported_request():
    with pytest.raises(UserError, match="requires a YOLO architecture, got ssd"):
        selection.should_use_cuda_graphs(True, ModelSpec.named("ssd"), torch.device("cuda"))
    with pytest.raises(UserError, match="requires a CUDA device"):
        selection.should_use_cuda_graphs(True, ModelSpec.named("yolo11n"), torch.device("cpu"))
    with pytest.raises(UserError, match="must be True, False or 'auto', got 'yes'"):
        sa_yolo.load("model.ckpt", cuda_graphs="yes")


@pytest.mark.cuda
def test_load_enables_device_engine_through_self_test():
    assert isinstance(sa_yolo.load(save_untrained_model("sa-yolo11n")).runtime.engine, DeviceEngine)
