"""The command table."""

from typing import NamedTuple


class Command(NamedTuple):
    module: str  # in this package. Imported on dispatch, so that `--help` imports no command
    summary: str

    @property
    def description(self) -> str:
        return f"{self.summary[0].upper()}{self.summary[1:]}."


COMMANDS = {
    "demo": Command("demo", "train and test a small model on synthetic scenes"),
    "check": Command("check", "report a dataset's contents and its problems"),
    "split": Command("split", "split a dataset into train, val and test, without data leakage"),
    "segment": Command("segment", "add model-labelled polygons to a dataset of boxes, with SAM 2.1"),
    "fit": Command("fit", "train a model, or resume a run"),
    "validate": Command("evaluate", "evaluate a checkpoint or an export on the val split"),
    "calibrate": Command("evaluate", "refit per-class confidence thresholds on val, into a new checkpoint"),
    "test": Command("evaluate", "evaluate a checkpoint or an export on the test split"),
    "predict": Command("predict", "detect defects in images, videos or a stream"),
    "watch": Command("watch", "monitor fixed cameras, and send an alarm when a defect or a camera changes"),
    "report": Command("report", "merge detections into a work list, by asset and against an earlier survey"),
    "defects": Command("defects", "list open defects, show their history, or close them as repaired"),
    "review": Command("review", "review findings or label images in a browser, to train on the result"),
    "explain": Command("explain", "draw Grad-CAM, attention and feature maps for images"),
    "study": Command("study", "run one of the papers' experiments, and write its tables and figures"),
    "dashboard": Command("dashboard", "save the shipped dashboards in a Weights & Biases project"),
    "export": Command("export", "write a checkpoint as ONNX or OpenVINO, and verify the result"),
    "import": Command("import_weights", "convert a YOLO11 or YOLOv8 .pt file into a checkpoint"),
    "info": Command("info", "describe an architecture, a checkpoint or an export"),
    "doctor": Command("doctor", "report on this machine, and check the kernel or an export"),
}
THREADS_HELP = "The maximum number of CPU threads; by default one for each core."
