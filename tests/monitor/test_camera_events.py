import cv2
import numpy as np
import pytest

from benchmarks.monitor.simulation import create_capture
from sa_yolo.inspection.register.cameras import read_camera_statuses
from sa_yolo.monitor.sources.captures import Unreachable
from sa_yolo.reports.builder import read_defects
from tests.monitor.site import OTHER_STAIN, PLAIN_FLOOR, STAIN, WIDTH, Site, blur_image, get_background

UNUSABLE, RESTORED, NEW = "camera.unusable", "camera.restored", "defect.new"


def add_clock(pixels, text):
    return cv2.putText(pixels.copy(), text, (5, 20), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (255, 255, 255), 2)


@pytest.mark.parametrize(
    ("reason", "distort"),
    [
        ("black", lambda pixels: add_clock(pixels // 30, "12:00:00")),
        ("blurred", blur_image),
        ("covered", lambda pixels: pixels // 40 + 110),
        ("covered", lambda pixels: np.hstack([pixels[:, :40], pixels[:, 40:] // 40 + 60])),
        ("moved", lambda pixels: np.roll(pixels, 90, axis=1)),
    ],
)
def test_unusable_images_raise_one_event_without_changing_defects(site, reason, distort):
    assert site.show(2, is_detected=False, distort=distort) == []
    assert site.show(5, is_detected=False, distort=distort) == [UNUSABLE]
    assert site.events[-1].fields["reason"] == read_camera_statuses(site.directory)[0].reason == reason
    assert site.show(6, STAIN) == [RESTORED]


def test_single_black_frame_raises_nothing(site):
    assert site.show(1, distort=np.zeros_like) + site.show(5, STAIN) == []


def test_frozen_image_with_a_running_clock_clears_nothing(site):
    pixels = site.camera.render_image().pixels
    assert site.show(1) == []
    types = [site.send(create_capture("yard", add_clock(pixels, str(index)), index)) for index in range(8)]
    assert types == [[], [], [], [], [UNUSABLE], [], [], []]
    assert site.events[-1].fields["reason"] == "frozen"
    assert site.show(4, STAIN) == [RESTORED]


@pytest.mark.parametrize(("is_final", "expected_index"), [(False, 2), (True, 0)])
def test_unreachable_camera_raises_one_event(site, is_final, expected_index):
    types = []
    for _ in range(5):
        types.append(site.send(Unreachable("yard", "timed out", is_final)))
        site.restart()
    assert types == [[UNUSABLE] if index == expected_index else [] for index in range(5)]
    assert site.events[-1].fields == {"reason": "unreachable", "detail": "timed out"}
    assert site.show(3, STAIN) == [RESTORED]


def test_infrared_switch_raises_nothing(site):
    for is_infrared in (True, False, True):
        site.camera.is_infrared = is_infrared
        assert site.show(5, STAIN) == []
    assert site.show(3, STAIN, OTHER_STAIN) == [NEW]


def test_plain_floor_is_usable_after_a_person_leaves():
    with Site("out", PLAIN_FLOOR) as site:
        assert site.show(4, obstacle=(100, 30, 160, 220)) + site.show(8) == []


def test_presets_are_separate_views():
    presets = [(get_background(1), [STAIN]), (get_background(2), []), (PLAIN_FLOOR, []), (get_background(3), [STAIN])]
    with Site("out") as site:
        for _ in range(6):
            for site.camera.background, stains in presets:
                site.show(1, *stains)
        assert [(event.type, event.fields["view"]) for event in site.events] == [(NEW, 0), (NEW, 3)]
        assert read_camera_statuses(site.directory)[0].view_count == 4


def test_moved_camera_is_watched_in_its_new_view(site):
    site.camera.background = get_background(5)
    assert site.show(12) == [UNUSABLE, RESTORED]
    assert site.show(3, OTHER_STAIN) == [NEW]
    assert [finding.change for finding in read_defects(site.directory)[1] if finding.priority] == [None, None]


def test_defect_keeps_its_id_in_an_overlapping_view():
    shift = 60
    panorama = get_background(0, WIDTH + shift)
    shifted_stain = type(STAIN)(STAIN.ring - np.float32([shift, 0]), STAIN.transmittance)
    with Site("out", panorama[:, :WIDTH].copy()) as site:
        site.show(4, STAIN)
        first_background, site.camera.background = site.camera.background, panorama[:, shift:].copy()
        assert site.show(6, shifted_stain) == [UNUSABLE]
        assert site.show(3, shifted_stain.scale_area(1.5)) == ["defect.grown"]
        assert site.events[-1].defect_id == site.events[0].defect_id
        site.camera.background = first_background
        assert site.show(8, STAIN.scale_area(1.5)) == [RESTORED]


def test_view_with_texture_in_other_regions_is_moved_and_not_covered():
    left, right = get_background(1).copy(), get_background(2).copy()
    left[:, WIDTH // 2 :] = right[:, : WIDTH // 2] = PLAIN_FLOOR[0, 0]
    with Site("out", left) as site:
        site.show(3)
        site.camera.background = right
        assert site.show(3, OTHER_STAIN) == [UNUSABLE, NEW]
    assert site.events[0].fields["reason"] == "moved"
