"""`sa-yolo info`."""

import json
import sys
from pathlib import Path

from sa_yolo.cli.arguments import CommandParser, parse_positive_int
from sa_yolo.core.errors import UserError
from sa_yolo.diagnostics.model_info import build_untrained_runtime, describe_model
from sa_yolo.inference.runtimes import open_runtime

_TITLES = {"gflops": "GFLOPs", "latency_ms": "latency, ms"}


def run_command(command: str, arguments: list[str]) -> None:
    parser = CommandParser(command)
    parser.add_argument("model", help="an architecture's name, a checkpoint or an export")
    parser.add_argument(
        "--classes", type=parse_positive_int, help="for an architecture (default 80, as in published counts)"
    )
    parser.add_argument("--image-size", type=parse_positive_int, help="for an architecture (default 640)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_device_option()
    options = parser.parse_args(arguments)

    is_trained = Path(options.model).exists()
    if not is_trained:
        runtime = build_untrained_runtime(
            options.model, options.classes or 80, options.image_size or 640, options.device
        )
    elif options.classes or options.image_size:
        raise UserError(
            f"--classes and --image-size apply only to an architecture, and {options.model} is a trained model."
        )
    else:
        runtime = open_runtime(Path(options.model), options.device)
    print(runtime.device_line, file=sys.stderr)

    properties = describe_model(runtime, is_trained)
    if options.json:
        print(json.dumps(properties | {"spec": runtime.metadata.spec}))
        return
    del properties["runtime"]  # already printed in the device line
    titles = [_TITLES.get(key, key.replace("_", " ")) for key in properties]
    title_width = max(map(len, titles))
    for title, value in zip(titles, properties.values(), strict=True):
        print(f"{title:<{title_width}}  {_format_value(value)}")


def _format_value(value: object) -> str:
    if value is None:  # an export's dynamic batch size
        return "dynamic"
    if isinstance(value, list):
        return ", ".join(map(str, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    return str(value)
