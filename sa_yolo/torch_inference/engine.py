"""The engine that keeps images on the device, and runs TTA, the network and candidate selection as CUDA graphs."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sa_yolo.core.letterbox import Letterbox
from sa_yolo.inference import tta
from sa_yolo.inference.engine import Engine, PendingCandidates
from sa_yolo.torch_inference.candidates import CandidateDownloader, compact_outputs, get_threshold_tensor
from sa_yolo.torch_inference.graphs import DEVICE_LOCK, SharedGraphRunner
from sa_yolo.torch_inference.resize import apply_letterbox, compute_tta_taps, resample_bilinear
from sa_yolo.torch_inference.transfer import upload_arrays

DeviceNetwork = Callable[[Tensor], tuple[Tensor, ...]]  # from uint8 (batch, height, width, 3) to `Candidates` tensors
_BATCH_SIZE_STEP = 8


class DeviceEngine(Engine[Tensor]):
    """Thread-safe. Tiles are gathered just before the graph, so that a graph does not depend on the image's size.

    Args:
        network: It must be capturable, and treat the inputs of a batch independently.
        device: The device of its weights.
        tile_batch_size: The default number of tiles in a batch.
    """

    is_asynchronous = True

    def __init__(self, network: DeviceNetwork, device: torch.device, tile_batch_size: int | None = None) -> None:
        self.device = device = torch.empty(0, device=device).device  # with its index: "cuda" differs between threads
        self.tile_batch_size = tile_batch_size
        self.graphs = SharedGraphRunner(partial(_find_candidates, network), device)
        self.downloader = CandidateDownloader()

    def upload_image(self, image: np.ndarray) -> Tensor:
        return upload_arrays([image], self.device)[0]

    def upload_batch(self, inputs: Sequence[np.ndarray]) -> Tensor:
        return upload_arrays(inputs, self.device)

    def extract_tiles(self, image: Tensor, windows: np.ndarray, letterbox: Letterbox) -> Tensor:
        left, top, right, bottom = windows[0].tolist()
        with DEVICE_LOCK:
            if len(windows) == 1:
                return apply_letterbox(image[None, top:bottom, left:right], letterbox)
            lefts, tops = upload_arrays(list(windows.T[:2].astype(np.int64)), self.device)
            # A view of every possible window, so that one kernel gathers the batch.
            all_windows = image.flatten(1).unfold(0, bottom - top, 1).unfold(1, 3 * (right - left), 3)
            return apply_letterbox(all_windows[tops, lefts].unflatten(2, (-1, 3)), letterbox)

    def submit(
        self, inputs: Tensor, min_score: float, batch_size: int, tta_letterboxes: Sequence[Letterbox] = ()
    ) -> PendingCandidates:
        input_count = inputs.shape[0]
        padding = max(0, min(_round_batch_size(input_count), batch_size) - input_count)
        if padding:
            inputs = functional.pad(inputs, (0, 0, 0, 0, 0, 0, 0, padding))
        taps, width = None, 0
        if tta_letterboxes:
            letterboxes = [*tta_letterboxes, *[tta_letterboxes[0]] * padding]
            taps = upload_arrays(list(map(compute_tta_taps, letterboxes)), self.device)
            width, _ = tta.upscale_letterbox(letterboxes[0]).input_size
        threshold = get_threshold_tensor(min_score, self.device)
        with self.graphs.run(inputs.contiguous(), threshold, taps, width) as (table, *prototypes):
            return self.downloader.start_download(table, input_count, *prototypes)


def _round_batch_size(count: int) -> int:
    """Round up to 1, 2, 4 or a multiple of 8, so that partial batches share a few graphs."""
    if count > _BATCH_SIZE_STEP:
        return math.ceil(count / _BATCH_SIZE_STEP) * _BATCH_SIZE_STEP
    return 1 << (count - 1).bit_length()


def _find_candidates(
    network: DeviceNetwork, inputs: Tensor, min_score: Tensor, tta_taps: Tensor | None, tta_width: int
) -> list[Tensor]:
    if tta_taps is not None:
        inputs = resample_bilinear(inputs, tta_taps, tta_width)
    return compact_outputs(network(inputs), min_score)
