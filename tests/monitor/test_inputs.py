import tempfile
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from benchmarks.monitor.simulation import Stain, create_capture
from sa_yolo.core.instances import Instances
from sa_yolo.inspection.register.cameras import read_camera_statuses
from sa_yolo.monitor.config import CameraConfig, WatchConfig
from sa_yolo.monitor.watcher import WatchModel, open_watcher
from tests.monitor.site import PLAIN_FLOOR, STAIN, Site, get_background

SIZES = st.sampled_from([(1, 1), (2000, 8), (3, 700), (40, 40), (160, 120), (320, 240)])
COORDINATES = st.sampled_from([0, 0.3, 0.31, 1])


def open_test_watcher(directory, detect):
    config = WatchConfig(Path(), Path(directory), (CameraConfig("yard", "test"),))
    return open_watcher(config, lambda: WatchModel(detect, ["oil"]))


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(SIZES, min_size=2, max_size=2), st.lists(st.tuples(*[COORDINATES] * 4), min_size=1, max_size=3))
def test_any_size_and_any_box_is_processed(caplog, sizes, corners):
    def detect(pixels):
        boxes = np.sort(np.reshape(corners, (-1, 2, 2)), axis=1) * pixels.shape[1::-1]
        return Instances.from_table([(*box.ravel(), 0.9, 0) for box in boxes])

    with tempfile.TemporaryDirectory() as directory, open_test_watcher(directory, detect) as watcher:
        for index in range(8):
            pixels = cv2.resize(get_background(), sizes[index // 4]) + np.uint8(index % 2)
            watcher.process_capture(create_capture("yard", pixels, index))
    assert not caplog.text


def test_failing_image_makes_only_its_camera_unusable(caplog):
    def detect(pixels):
        raise ValueError("singular matrix")

    with open_test_watcher("out", detect) as watcher:
        events = [watcher.process_capture(create_capture("yard", get_background(), index)) for index in range(3)]
    assert [len(group) for group in events] == [0, 0, 1]
    assert "singular matrix" in read_camera_statuses(Path("out"))[0].detail
    assert "singular matrix" in caplog.text


def test_change_of_resolution_raises_nothing():
    with Site("out") as site:
        site.show(4, STAIN)
        site.camera.background = cv2.resize(site.camera.background, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)
        assert site.show(6, Stain(2 * STAIN.ring, STAIN.transmittance)) == []


@pytest.mark.parametrize("background", [None, PLAIN_FLOOR])
def test_opaque_stain_that_covers_a_third_of_the_image_has_grown(background):
    stain = Stain(STAIN.ring + np.float32([50, -10]), (0.02, 0.02, 0.02))
    with Site("out", background) as site:
        assert site.show(4, stain) + site.show(6, stain.scale_area(14)) == ["defect.new", "defect.grown"]


@pytest.mark.parametrize(("clean_count", "black_index"), [(0, None), (5, None), (0, 2), (2, 1)])
def test_identical_copies_confirm_a_new_defect(clean_count, black_index):
    with Site("out") as site:
        clean, stained = (site.camera.render_image(stains).pixels for stains in ([], [STAIN]))
        site.show(clean_count, distort=lambda _: clean)
        for index in range(3):
            if index == black_index:
                site.show(1, distort=np.zeros_like)
            site.show(1, STAIN, distort=lambda _: stained)
    assert [event.type for event in site.events if event.defect_id] == ["defect.new"]
