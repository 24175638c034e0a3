"""The columns that a study's table can contain."""

from typing import NamedTuple


class StudyColumn(NamedTuple):
    title: str
    display_factor: float = 1  # converts the value in table.csv to the displayed one
    digits: int = 1
    is_score: bool = False
    is_paired: bool = True  # whether it varies by seed, and so has a standard deviation and a confidence interval


COLUMNS = {
    "precision": StudyColumn("Precision (%)", 100, is_score=True),
    "recall": StudyColumn("Recall (%)", 100, is_score=True),
    "f1": StudyColumn("F1 (%)", 100, is_score=True),
    "map50": StudyColumn("mAP50 (%)", 100, is_score=True),
    "map50_95": StudyColumn("mAP50-95 (%)", 100, is_score=True),
    "mask_map50": StudyColumn("Mask mAP50 (%)", 100, is_score=True),
    "mask_map50_95": StudyColumn("Mask mAP50-95 (%)", 100, is_score=True),
    "mask_iou": StudyColumn("Mask IoU (%)", 100, is_score=True),
    "fps": StudyColumn("FPS"),
    "latency_ms": StudyColumn("Latency (ms)", digits=2),
    "inference_ms": StudyColumn("Inference at batch 16 (ms)", digits=2),
    "nms_ms": StudyColumn("NMS (ms)", digits=2),
    "memory_mb": StudyColumn("Memory (MB)", is_paired=False),
    "file_mb": StudyColumn("Weights file (MB)", is_paired=False),
    "parameters": StudyColumn("Parameters (M)", 1e-6, 2, is_paired=False),
    "layers": StudyColumn("Layers", digits=0, is_paired=False),
    "gflops": StudyColumn("GFLOPs", is_paired=False),
    "coco_parameters": StudyColumn("Parameters, 80 classes (M)", 1e-6, 2, is_paired=False),
    "coco_gflops": StudyColumn("GFLOPs, 80 classes at 640 px", is_paired=False),
}
# Each expands to these columns for every class or scenario, with keys such as "class/broken/recall".
EXPANSIONS = {
    "classes": ("class", ("precision", "recall", "f1", "map50")),
    "scenarios": ("scenario", ("precision", "recall", "map50", "map50_95")),
}


def get_column(key: str) -> StudyColumn:
    column = COLUMNS[key.rpartition("/")[2]]
    return column._replace(title=column.title.replace("mAP", "AP")) if key.startswith("class/") else column


def get_column_group(key: str) -> str:
    """Return the class or scenario of `key`, such as "class broken", or "" for the whole split."""
    return key.rpartition("/")[0].replace("/", " ", 1)
