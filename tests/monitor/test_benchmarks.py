from pathlib import Path

from benchmarks.monitor.replay import IMAGE_COUNT, run_replay, summarize_rows
from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.monitor.tracking.frames import encode_jpeg
from tests.monitor.site import HEIGHT, WIDTH, get_background


def test_replay_with_a_noisy_detector_raises_one_event_per_change():
    Path("floor.jpg").write_bytes(encode_jpeg(get_background()))
    image = LabelledImage(Path("floor.jpg"), WIDTH, HEIGHT, Instances.create_empty())
    changes, (false_events,) = summarize_rows(list(run_replay(image, 0, None, has_masks=True)), IMAGE_COUNT)
    assert [(row["count"], row["one_event"]) for row in changes] == [(2, 2)] * 3
    assert false_events["per_1000"] == 0
