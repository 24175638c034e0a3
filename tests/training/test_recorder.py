import pytest

from sa_yolo.training.recorder import estimate_remaining_seconds


@pytest.mark.parametrize(
    ("seconds", "epoch_count", "expected"),
    [([50], 5, 200), ([50, 10, 20], 5, 30), ([50, 10], 2, 0), ([50], -1, 0), ([50], None, 0)],
)
def test_estimate_remaining_seconds_excludes_warm_up(seconds, epoch_count, expected):
    history = [{"epoch": index + 1, "seconds": value} for index, value in enumerate(seconds)]
    assert estimate_remaining_seconds(history, epoch_count) == expected
