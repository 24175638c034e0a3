"""Out-of-distribution (OOD) detection, on synthetic images."""

import json

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sa_yolo
from sa_yolo.core.equipment import find_equipment_classes
from sa_yolo.inference.ood import OodDetector, add_val_scores, build_ood_profile, compute_ood_descriptor
from tests.support import TINY_SETTINGS, build_detections, build_labelled_image

TOWER = [0, 0, 100, 100]
CRACK = [10, 10, 20, 20]
THRESHOLDS = np.array([0.2, 0.2])


def create_texture(seed, roughness=1.0):
    """Return a texture with a random color and grain size."""
    rng = np.random.default_rng(seed)
    grain = cv2.resize(rng.normal(size=(rng.integers(6, 40), rng.integers(6, 40), 3)), (64, 48))
    return (rng.uniform(80, 170, 3) + grain * roughness * rng.uniform(5, 20, 3)).clip(0, 255).astype(np.uint8)


def create_tower_detection(score):
    return build_detections([TOWER], [score], [0])


@pytest.fixture(scope="module")
def profile():
    images = [build_labelled_image([TOWER, CRACK], [0, 1], path=str(seed)) for seed in range(120)]
    base_profile = build_ood_profile(images[:90], images[90:], lambda item: create_texture(int(item.path.name)))
    val_detections = [build_detections([TOWER, CRACK], [score, 0.5], [0, 1]) for score in np.linspace(0.6, 0.9, 30)]
    return json.loads(json.dumps(add_val_scores(base_profile, val_detections)))


@pytest.fixture(scope="module")
def in_distribution():
    return [compute_ood_descriptor(create_texture(seed)) for seed in range(1000, 1200)]


def run_ood_detection(profile, descriptors, tower_scores=(0.6, 0.9), thresholds=THRESHOLDS):
    detector = OodDetector(profile, thresholds)
    for item, score in zip(descriptors, np.random.default_rng(0).uniform(*tower_scores, len(descriptors)), strict=True):
        detector.add_image(
            item, create_tower_detection(score) if score >= thresholds[0] else build_detections([], [], [])
        )
    return detector.get_result()


@pytest.mark.parametrize("image_count", [1, 5, 30])
def test_defect_free_run_is_in_distribution(profile, in_distribution, image_count):
    results = [run_ood_detection(profile, in_distribution[start : start + image_count]) for start in range(0, 170, 10)]
    assert set(results) == {(False, "")}


@pytest.mark.parametrize(("image_count", "roughness"), [(30, 3), (1, 30)])
def test_texture_shift_is_ood(profile, image_count, roughness):
    result = run_ood_detection(
        profile, [compute_ood_descriptor(create_texture(seed, roughness)) for seed in range(image_count)]
    )
    assert result.is_ood
    assert "textures" in result.message
    assert "equipment" not in result.message
    assert "--model.init" in result.message


def test_low_equipment_confidence_is_ood_above_threshold(profile, in_distribution):
    assert "equipment" in run_ood_detection(profile, in_distribution[:30], (0, 0.6)).message
    assert not run_ood_detection(profile, in_distribution[:30], thresholds=np.array([0.95, 0.95])).is_ood


def test_small_deviations_require_mean_shift(profile):
    distances = np.quantile(profile["distances"], np.linspace(0.6, 0.8, 30))[:, None]
    scattered = np.random.default_rng(0).normal(size=(30, len(profile["mean"])))

    def create_descriptors(directions):
        whitened = distances * directions / np.linalg.norm(directions, axis=1, keepdims=True)
        return list(profile["mean"] + whitened @ np.linalg.inv(profile["whitening"]))

    assert not run_ood_detection(profile, create_descriptors(scattered)).is_ood
    assert run_ood_detection(profile, create_descriptors(scattered + 2)).is_ood
    assert not run_ood_detection(profile, create_descriptors(scattered + 2)[:10]).is_ood


def test_weak_evidence_combines(profile, in_distribution):
    rougher = [compute_ood_descriptor(create_texture(seed, 1.35)) for seed in range(1000, 1060)]
    lower_scores = (0.56, 0.8)
    assert not run_ood_detection(profile, rougher).is_ood
    assert not run_ood_detection(profile, in_distribution[:60], lower_scores).is_ood
    assert run_ood_detection(profile, rougher, lower_scores).is_ood


def test_long_run_ignores_negligible_shift(profile, in_distribution):
    large_val_profile = profile | {"equipment_scores": np.linspace(0.6, 0.9, 300).tolist()}
    assert not run_ood_detection(large_val_profile, in_distribution * 10, (0.55, 0.85)).is_ood


def test_descriptor_is_robust_to_jpeg_compression():
    pixels = (cv2.resize(create_texture(0), (416, 234)) + np.random.default_rng(0).normal(0, 3, (234, 416, 3))).astype(
        np.uint8
    )
    _, encoded = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 70])
    assert compute_ood_descriptor(cv2.imdecode(encoded, cv2.IMREAD_COLOR)) == pytest.approx(
        compute_ood_descriptor(pixels), abs=0.06
    )


def test_repeated_scene_counts_once(profile, in_distribution):
    assert not run_ood_detection(profile, in_distribution[:2] * 100, (0, 0.1)).is_ood


def test_result_is_none_without_evidence(profile, in_distribution):
    images = [build_labelled_image([TOWER], [0])] * 9
    assert add_val_scores(build_ood_profile(images, [], lambda _: create_texture(0)), []) == {}
    assert run_ood_detection({}, in_distribution[:30]).is_ood is None
    assert run_ood_detection(profile | {"version": 99}, in_distribution[:30]).is_ood is None
    assert run_ood_detection(profile, []).is_ood is None


def test_equipment_classes_contain_other_classes():
    assert find_equipment_classes([build_labelled_image([CRACK, TOWER], [0, 2]), build_labelled_image([], [])]) == [2]
    assert find_equipment_classes([build_labelled_image([TOWER, CRACK], [0, 0])]) == [], (
        "a leak in every photo is still a defect"
    )
    assert find_equipment_classes([build_labelled_image([TOWER, [200, 0, 210, 10]], [0, 1])]) == []


def test_profile_handles_constant_images():
    gray = np.full((48, 64, 3), 90, np.uint8)
    constant_profile = build_ood_profile([build_labelled_image([], [])] * 12, [], lambda _: gray)
    assert not run_ood_detection(constant_profile, [compute_ood_descriptor(gray + 1)]).is_ood
    assert run_ood_detection(constant_profile, [compute_ood_descriptor(create_texture(0))]).is_ood


@given(st.integers(1, 700), st.integers(1, 700), st.integers(0, 99))
def test_descriptor_is_mirror_invariant(width, height, seed):
    pixels = cv2.resize(create_texture(seed), (width, height))
    assert compute_ood_descriptor(pixels[:, ::-1]) == pytest.approx(compute_ood_descriptor(pixels), abs=0.15)


def test_profile_is_stored_in_checkpoint_metadata(trained, exports):
    stored = sa_yolo.load(trained / "best.ckpt").runtime.metadata.familiarity
    assert 1000 < len(json.dumps(stored)) < 10_000
    assert sa_yolo.load(exports["onnx"]).runtime.metadata.familiarity == stored


def test_model_that_was_never_validated_has_profile(scenes, tmp_path):
    trainer = {"limit_train_batches": 1, "limit_val_batches": 0}
    run = sa_yolo.fit(scenes, out=tmp_path / "run", trainer=trainer, **TINY_SETTINGS | {"epochs": 1, "verbose": False})
    detector = OodDetector(sa_yolo.load(run.last).runtime.metadata.familiarity, np.full(8, 0.2))
    magenta = np.full((48, 64, 3), (255, 0, 255), np.uint8)
    detector.add_image(compute_ood_descriptor(magenta), build_detections([], [], []))
    assert detector.get_result().is_ood
