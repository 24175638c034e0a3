"""A camera's recent uploads, from which its usual rate and a file's lateness follow."""

from dataclasses import dataclass, replace
from statistics import median, median_low

_DAY_SECONDS = 86_400
_MIN_GAP_SECONDS = 1.0  # shorter gaps are within a burst
_RECENT_GAP_COUNT = 15
_MIN_GAP_COUNT = 3
_DAY_COUNT = 7
_MIN_TIMEOUT_SECONDS = 180.0
_UNKNOWN_RATE_TIMEOUT_SECONDS = 26 * 3600.0
_MAX_LATENESS_SECONDS = 7 * _DAY_SECONDS  # a larger step backwards is a reset of the camera's clock


@dataclass(frozen=True)
class UploadHistory:
    """Times are POSIX timestamps. The register stores these fields.

    Attributes:
        handled_time: When the last file was handled, by this machine's clock. Before the first, when watching began.
        capture_time: The latest capture time.
        arrival_time: When the file with that capture time arrived, by the file server's clock.
        sort_key: The `build_sort_key` of that file's path.
        recent_gaps: The latest intervals between uploads, in seconds.
        daily_gaps: The day number and the longest interval of each of the latest days with uploads.
    """

    handled_time: float = 0.0
    capture_time: float = 0.0
    arrival_time: float = 0.0
    sort_key: str = ""
    recent_gaps: tuple[float, ...] = ()
    daily_gaps: tuple[tuple[int, float], ...] = ()

    def is_late(self, capture_time: float, sort_key: str) -> bool:
        """Return whether both time and name put a file before the latest one. Either alone can be a reset or a copy."""
        return 0 < self.capture_time - capture_time < _MAX_LATENESS_SECONDS and sort_key < self.sort_key

    def add_upload(self, capture_time: float, arrival_time: float, sort_key: str, now: float) -> "UploadHistory":
        if self.is_late(capture_time, sort_key):
            return replace(self, handled_time=now)
        recent_gaps, daily_gaps = self.recent_gaps, dict(self.daily_gaps)
        # Images that are synchronized in batches arrive less often than they are captured.
        gap = max(capture_time - self.capture_time, arrival_time - self.arrival_time)
        if self.sort_key and gap >= _MIN_GAP_SECONDS:
            recent_gaps = (*recent_gaps, gap)[-_RECENT_GAP_COUNT:]
            day = int(capture_time // _DAY_SECONDS)
            daily_gaps[day] = max(gap, daily_gaps.get(day, 0))
        latest_daily_gaps = tuple(daily_gaps.items())[-_DAY_COUNT:]
        return UploadHistory(now, capture_time, arrival_time, sort_key, recent_gaps, latest_daily_gaps)

    def estimate_timeout(self) -> float:
        """Return the seconds without an upload after which the camera is overdue.

        A pause that recurs on most days, such as the night of a daylight camera, is normal. One outage is not.
        """
        if len(self.recent_gaps) < _MIN_GAP_COUNT:
            return _UNKNOWN_RATE_TIMEOUT_SECONDS
        daily_gaps = [gap for _, gap in self.daily_gaps]
        daily_pause = median_low(daily_gaps) if len(daily_gaps) > 1 else 0
        return max(3 * median(self.recent_gaps), 1.25 * daily_pause, _MIN_TIMEOUT_SECONDS)
