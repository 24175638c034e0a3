"""`benchmarks.kernel.batch_norm`."""

import csv
import json
from pathlib import Path

import pytest
import torch

from benchmarks.kernel import batch_norm


def test_main_writes_latency_and_memory_rows():
    batch_norm.main(["--tiny", "--out=out"])
    rows = list(csv.DictReader(Path("out/batch_norm.csv").read_text().splitlines()))
    assert {row["form"] for row in rows} == {"sa_yolo", "eager", "copy"}
    assert {row["backend"] for row in rows} == {"triton"}
    assert all(float(row["p50_ms"]) > 0 and float(row["peak_mb"]) > 0 for row in rows)
    latency_table, _ = json.loads(Path("out/batch_norm.tables.json").read_text()).values()
    assert "speedup over eager" in latency_table[0]


def test_list_layer_shapes_finds_every_pair():
    shapes = batch_norm.list_layer_shapes(4, 256, 416)
    assert (len(shapes), shapes[0]) == (77, (4, 32, 128, 208))


def test_check_results_rejects_wrong_gradient():
    layer = batch_norm.create_layer((2, 4, 5, 5), torch.float32, "nchw")
    with pytest.raises(ValueError, match="input gradient"):
        batch_norm.check_results(lambda x, norm: batch_norm.apply_eager(x, norm) + x - x.detach(), layer)


def test_build_tables_divides_baselines_by_fused_latency():
    times = {"sa_yolo": 2.0, "eager": 6.0, "compiled": 3.0}
    rows = [{"case": "a", "clock": "graph", "form": form, "p50_ms": ms, "peak_mb": 1.0} for form, ms in times.items()]
    (row,), _ = batch_norm.build_tables(rows).values()
    assert (row["speedup over eager"], row["speedup over compiled"]) == (3, 1.5)
