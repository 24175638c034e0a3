"""The array operations under the predictor, and their NumPy implementation, which works with any runtime."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from sa_yolo.core.letterbox import Letterbox
from sa_yolo.inference import tta

# Boxes (..., anchor points, 4) in input pixels, and scores (..., anchor points, classes). A model with masks adds
# coefficients (..., anchor points, K) and prototypes (..., height / 4, width / 4, K). All are float32.
Candidates = tuple[np.ndarray, ...]
RunNetwork = Callable[[np.ndarray], Candidates]  # from uint8 RGB inputs (batch, height, width, 3)
PendingCandidates = Callable[[], Sequence[Candidates]]  # blocks, then returns the candidates of each input


class Engine[Array](ABC):
    """Builds network inputs and runs the network. `Array` is uint8 RGB, channels last, in the engine's own memory."""

    is_asynchronous = False  # whether `submit` returns before the network has run
    tile_batch_size: int | None = None  # the default for tiles, if it differs from the runtime's batch size

    @abstractmethod
    def upload_image(self, image: np.ndarray) -> Array:
        """Return a full-size image for `extract_tiles`."""

    @abstractmethod
    def upload_batch(self, inputs: Sequence[np.ndarray]) -> Array:
        """Return letterboxed inputs of one size as a batch."""

    @abstractmethod
    def extract_tiles(self, image: Array, windows: np.ndarray, letterbox: Letterbox) -> Array:
        """Return a batch with the letterboxed crop of each xyxy window of `image`. The windows have one size."""

    @abstractmethod
    def submit(
        self, inputs: Array, min_score: float, batch_size: int, tta_letterboxes: Sequence[Letterbox] = ()
    ) -> PendingCandidates:
        """Run the network on a batch.

        Args:
            inputs: The batch.
            min_score: Candidates with no class score of at least this value may be omitted. The rest keep their order.
            batch_size: The largest size to which the batch may be padded.
            tta_letterboxes: If provided, the letterbox of each input, which is then upscaled and mirrored first.
                All must have the same upscaled input size.
        """


class HostEngine(Engine[np.ndarray]):
    """Builds the inputs with OpenCV, and returns every candidate."""

    def __init__(self, network: RunNetwork) -> None:
        self.network = network

    def upload_image(self, image: np.ndarray) -> np.ndarray:
        return image

    def upload_batch(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        return np.stack(inputs)

    def extract_tiles(self, image: np.ndarray, windows: np.ndarray, letterbox: Letterbox) -> np.ndarray:
        return np.stack([letterbox.create_input(image[top:bottom, left:right]) for left, top, right, bottom in windows])

    def submit(
        self, inputs: np.ndarray, min_score: float, batch_size: int, tta_letterboxes: Sequence[Letterbox] = ()
    ) -> PendingCandidates:
        if tta_letterboxes:
            inputs = np.stack(list(map(tta.create_tta_input, tta_letterboxes, inputs)))
        candidates = list(zip(*self.network(inputs), strict=True))
        return lambda: candidates
