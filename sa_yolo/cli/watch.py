"""`sa-yolo watch`."""

from pathlib import Path

from sa_yolo.cli.arguments import CommandParser, add_conf_option, add_tiling_options, parse_thresholds
from sa_yolo.cli.startup import print_first_line, require_model, require_path
from sa_yolo.core.errors import UserError
from sa_yolo.monitor.config import WatchConfig
from sa_yolo.monitor.config_parser import build_watch_config
from sa_yolo.monitor.urls import redact_urls

_YAML_SUFFIXES = (".yaml", ".yml")
_EPILOG = (
    "In a URL, ${NAME} stands for an environment variable; quote it, so that the shell does not expand it. "
    "SA_YOLO_WEBHOOK_SECRET is the webhook's signing secret."
)


def run_command(command: str, arguments: list[str]) -> None:
    try:
        config = parse_watch_arguments(command, arguments)
    except UserError as error:  # a message may quote a misplaced URL
        raise UserError(redact_urls(str(error))) from None
    print_first_line(f"Starting watch on {', '.join(camera.name for camera in config.cameras)}: loading the model.")

    from sa_yolo.monitor.runner import run_watch

    run_watch(config)


def parse_watch_arguments(command: str, arguments: list[str]) -> WatchConfig:
    options = vars(_build_parser(command).parse_intermixed_args(arguments))
    inputs = options.pop("inputs", [])
    yaml_inputs = [text for text in inputs if text.lower().endswith(_YAML_SUFFIXES) and "://" not in text]
    config_paths = [Path(text).expanduser() for text in (*options.pop("config", ()), *yaml_inputs)]
    if len(config_paths) > 1:
        raise UserError(f"watch reads one YAML file, got {', '.join(map(str, config_paths))}. Merge them.")
    config_path = config_paths[0] if config_paths else None
    require_path(config_path, "Give the YAML file that lists the cameras.")
    sources = [text for text in inputs if text not in yaml_inputs]
    if sources:
        options["model"] = sources.pop(0)
        require_model(options["model"])
    for key in ("webhook", "mqtt"):
        if key in options:
            options[key], *further_urls = options[key]
            if further_urls:
                raise UserError(f"--{key} takes one URL, got {len(further_urls) + 1}. Forward the events from there.")
    conf, class_conf = parse_thresholds(options.pop("conf"))
    if conf is not None or class_conf:
        options["conf"] = {**class_conf, **({} if conf is None else {None: conf})}
    once = options.pop("once", False)
    config = build_watch_config(config_path, sources, options, once)
    require_model(str(config.model))
    return config


def _build_parser(command: str) -> CommandParser:
    parser = CommandParser(command, _EPILOG, omit_defaults=True)
    add = parser.add_argument
    add(
        "inputs",
        nargs="*",
        metavar="MODEL SOURCE",
        help="a checkpoint or an export, and then upload directories, snapshot URLs, RTSP URLs or a YAML file",
    )
    add("--config", action="append", metavar="FILE", help="a YAML file with named cameras and any of these options")
    add("--out", metavar="DIR", help="the directory of the register and events.jsonl; use the same one at each start")
    add("--interval", metavar="S", help="seconds between a URL's images (60), or between a directory's polls (2)")
    add("--once", action="store_true", help="handle what is new, deliver its events and exit")
    add("--webhook", action="append", metavar="URL", help="POST each event to this URL, signed and with a crop")
    add("--mqtt", action="append", metavar="URL", help="publish each event to mqtt[s]://[USER:PASSWORD@]HOST[/PREFIX]")
    add("--retention-days", metavar="DAYS", help="for how long to keep a closed defect's evidence; by default 30")
    add_conf_option(parser)
    add_tiling_options(parser)
    add("--device", help="for a checkpoint: auto, cpu, or a GPU such as cuda:0")
    return parser
