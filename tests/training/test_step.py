import pytest
import torch

import sa_yolo
from sa_yolo.config.settings import LossGains
from sa_yolo.data.loading.dataset import DetectionBatch
from sa_yolo.losses.terms import Targets
from sa_yolo.system import hardware
from sa_yolo.training.loss_log import DivergenceError, LossLog

DEVICE = hardware.get_default_device()


def create_batch(boxes):
    corners = torch.rand(2, boxes, 2) * 40
    fields = (torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8), torch.cat([corners, corners + 20], 2))
    return DetectionBatch(*(field.to(DEVICE) for field in (*fields, torch.randint(2, (2, boxes)), torch.arange(2))))


def test_loss_compiles_to_one_graph_for_any_progress():
    network, graphs, batch = sa_yolo.build_model("sa-yolo11n", 2).to(DEVICE), [], create_batch(4)
    compiled = torch.compile(
        network.compute_losses, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for progress in (0.1, 0.8):
        targets = Targets(batch.boxes, batch.labels, torch.tensor(progress, device=DEVICE))
        expected = network.compute_losses(batch.images / 255, targets._replace(progress=progress), LossGains())
        torch.testing.assert_close(compiled(batch.images / 255, targets, LossGains()), expected, rtol=1e-4, atol=1e-5)
    assert len(graphs) == 1


def test_loss_log_names_first_non_finite_batch():
    log = LossLog()
    for terms in ([1.0, 2.0], [3.0, 4.0], [1.0, torch.nan], [torch.nan, torch.nan]):
        log.add(["box", "cls"], torch.tensor(terms))
    with pytest.raises(DivergenceError, match="the cls loss of batch 3 "):
        log.read()
    assert log.compute_means() == {"box": 2, "cls": 3}
