import csv
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from sa_yolo.studies import scheduling
from sa_yolo.studies.definition import Study
from sa_yolo.studies.directory import StudyRun
from sa_yolo.studies.results import StudyResults, summarise_paired
from sa_yolo.studies.tables import write_study_tables


@given(st.integers(2, 9), st.integers(0, 999))
def test_summarise_paired_matches_paired_t_test(seed_count, random_seed):
    values, baseline_values = np.random.default_rng(random_seed).random((2, seed_count + 1))
    summary = summarise_paired(dict(enumerate(values)), dict(enumerate(baseline_values[:-1])))
    test = stats.ttest_rel(values[:-1], baseline_values[:-1])
    assert (summary.diff_low, summary.diff_high) == pytest.approx(test.confidence_interval())
    assert summary.is_significant == (test.pvalue < 0.05)
    assert (summary.mean, summary.std) == pytest.approx((values.mean(), values.std(ddof=1)))


def test_single_seed_is_never_significant():
    assert not summarise_paired({0: 0.9}, {0: 0.1}).is_significant


def test_study_tables_format_results():
    markup_name = "=1|<b>50%_\\input"
    scores = {"base": [0.5, 0.6, 0.7], "steady": [0.51, 0.611, 0.709], markup_name: [0.9, 0.5, 0.8]}
    runs = [
        (StudyRun(name, seed, Path(), {}), {"map50": value, "architecture": "yolo11n"})
        for name, values in scores.items()
        for seed, value in enumerate(values)
    ]
    study = Study("s", "Title", dict.fromkeys(scores, {}), "base")  # noqa: RUF024
    write_study_tables(Path(), StudyResults(study, ["map50"], runs, []), "mine", [])
    markdown, latex = Path("table.md").read_text(), Path("table.tex").read_text()
    assert "| base | 3 | 60.0 ± 10.0 |" in markdown
    assert "| steady | +1.0 [+0.8, +1.2] * |" in markdown
    assert r"| =1\|\<b\>50%\_\\input | +13.3 [-49.2, +75.8] |" in markdown
    assert r"50\%\_\textbackslash{}input" in latex
    rows = list(csv.DictReader(Path("table.csv").read_text().splitlines()))
    assert [(row["variant"], row["recipe"]) for row in rows] == [
        (n, "mine") for n in ("base", "steady", f"'{markup_name}")
    ]
    assert (rows[0]["map50_diff"], float(rows[1]["map50_diff"])) == ("", pytest.approx(0.01))


@pytest.mark.parametrize(
    ("visible", "jobs", "expected"), [("", None, ["0", "1"]), ("5,3", None, ["5", "3"]), ("5,3", 3, ["5", "3", "5"])]
)
def test_worker_environments_cover_visible_gpus(monkeypatch, visible, jobs, expected):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [
        environment["CUDA_VISIBLE_DEVICES"] for environment in scheduling.create_worker_environments(jobs, True)
    ] == expected
