"""`sa-yolo explain`: draw Grad-CAM heatmaps, attention maps and feature maps."""

import sys
from pathlib import Path
from typing import Any

from sa_yolo.cli.arguments import CommandParser, parse_positive_int
from sa_yolo.cli.startup import print_first_line, require_model, require_sources
from sa_yolo.core.errors import UserError
from sa_yolo.core.progress import track_progress
from sa_yolo.io import files
from sa_yolo.io.tables import format_text_table

_OUTPUT_SUBDIRECTORY = "explanations"


def run_command(command: str, arguments: list[str]) -> None:
    parser = CommandParser(command)
    parser.add_argument("model", help="a checkpoint")
    parser.add_argument("sources", nargs="*", help="images, directories or globs")
    parser.add_argument("--out", type=Path, help="the output directory; by default a new one under runs/")
    parser.add_argument("--class", dest="class_name", metavar="NAME", help="explain only this class's detections")
    parser.add_argument(
        "--box", type=parse_positive_int, metavar="N", help="explain only the N-th best detection, from 1"
    )
    parser.add_argument("--layer", action="append", default=[], help="repeatable; by default the head's inputs")
    parser.add_argument("--list-layers", action="store_true", help="print the names that --layer takes")
    parser.add_argument("--method", choices=("elementwise", "pooled"), default="elementwise", help="of Grad-CAM")
    parser.add_argument("--conf", type=float, help="the confidence threshold; by default the model's")
    parser.add_device_option()
    options = parser.parse_intermixed_args(arguments)
    if not (options.sources or options.list_layers):
        parser.error("Give the images to explain")
    require_model(options.model)
    require_sources(options.sources)
    print_first_line("Starting explain: loading PyTorch and the model.")

    from sa_yolo.explain import Explainer
    from sa_yolo.inference.output_names import assign_output_names
    from sa_yolo.inference.sources import FileInput, expand_input_name

    inputs = list(dict.fromkeys(item for source in options.sources for item in expand_input_name(source)))
    image_paths = [item.path for item in inputs if isinstance(item, FileInput) and not item.is_video]
    if inputs and not image_paths:
        raise UserError(
            "`explain` takes images, not videos. `predict --labels yolo` saves the video frames that have detections."
        )
    input_directories = [Path(source) for source in options.sources if Path(source).is_dir()]
    files.check_output_directory(options.out, [_OUTPUT_SUBDIRECTORY], input_directories)
    explainer = Explainer(options.model, options.device)
    if options.list_layers:
        print(format_text_table([("layer", "channels x rows x columns"), *explainer.layers().items()]))
        return
    target = (options.layer, options.class_name, options.box, options.conf)
    explainer.check(*target)
    print(explainer.device_line, file=sys.stderr)

    names = assign_output_names(inputs)
    failure_count = 0
    with files.lock_output_directory(
        options.out, command, [_OUTPUT_SUBDIRECTORY], input_directories
    ) as output_directory:
        for image_path in track_progress(image_paths, "Explaining images", len(image_paths)):
            try:
                explanation = explainer.explain(image_path, *target, options.method)
            except UserError as error:
                print(f"{image_path}: {error}", file=sys.stderr)
                failure_count += 1
                continue
            if explanation.is_guess:
                print(f"{image_path}: no detection reaches the threshold, so the top candidate is explained.")
            if not explanation.heat.any():
                print(
                    f"{image_path}: the layer does not raise the score, so the heatmap is empty. "
                    "Try an earlier --layer."
                )
            _save_visualizations(explainer, explanation, output_directory / _OUTPUT_SUBDIRECTORY / names[image_path])

    video_count = len(inputs) - len(image_paths)
    skipped = f", and skipped {video_count} video(s)" if video_count else ""
    print(
        f"Explained {len(image_paths) - failure_count} image(s){skipped}. "
        f"The results are in {output_directory / _OUTPUT_SUBDIRECTORY}"
    )
    if failure_count:
        raise UserError(f"{failure_count} image(s) could not be explained.")


def _save_visualizations(explainer: Any, explanation: Any, stem: Path) -> None:
    from sa_yolo.drawing.plotting import save_image_grid

    stem.parent.mkdir(parents=True, exist_ok=True)
    with files.open_atomic(Path(f"{stem}.gradcam.png"), durable=False) as file:
        explanation.draw().save(file, "PNG", compress_level=1)
    sheets = {
        "simamws": explainer.attention_maps(explanation.photo),
        "features": explainer.feature_maps(explanation.photo),
    }
    for kind, panels in sheets.items():
        if panels:
            save_image_grid(Path(f"{stem}.{kind}.png"), panels, len(panels))
