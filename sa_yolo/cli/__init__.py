"""The `sa-yolo` command line: parse options, dispatch to a command, and print a UserError as a single message."""

import argparse
import importlib
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from sa_yolo.cli.commands import COMMANDS
from sa_yolo.core.errors import UserError, format_suggestion
from sa_yolo.core.logs import log_to_console
from sa_yolo.system.threads import limit_threads


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, by default `sys.argv[1:]`, and return its exit status."""
    command, *remaining_arguments = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):  # the console's encoding may not cover every file or class name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _dispatch_command(command, remaining_arguments)
    except UserError as error:
        _print_error(str(error))
    except ModuleNotFoundError as error:  # in an inference-only installation
        _print_error(f"`{command}` needs {error.name}, which is not installed. Install sa-yolo in full.")
    except BrokenPipeError:  # as in `sa-yolo check | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        cause = error.strerror or str(error)
        _print_error(f"{error.filename}: {cause}" if error.filename else cause)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 1


def _dispatch_command(command: str, arguments: list[str]) -> int:
    if command in ("-h", "--help"):
        lines = "".join(f"  {name:<11}{entry.summary}\n" for name, entry in COMMANDS.items())
        print(f"usage: sa-yolo COMMAND [options]\n\n{lines}\n`sa-yolo COMMAND --help` lists a command's options.")
        return 0
    if command == "--version":
        print(importlib.import_module("importlib.metadata").version("sa-yolo"))
        return 0
    if command not in COMMANDS:
        hint = format_suggestion(command, COMMANDS)
        raise UserError(f"There is no command {command!r}.{hint} The commands are {', '.join(COMMANDS)}.")
    thread_count, arguments = _extract_threads(arguments)
    # Limit threads before the command's imports, because libraries size their thread pools when they load.
    with limit_threads(thread_count), log_to_console(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")  # the image loader reports these problems itself
        warnings.showwarning = lambda message, *_, **__: print(message, file=sys.stderr)
        module = importlib.import_module(f"sa_yolo.cli.{COMMANDS[command].module}")
        return module.run_command(command, arguments) or 0


def _extract_threads(arguments: list[str]) -> tuple[int | None, list[str]]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--threads", type=int)
    try:
        options, remaining_arguments = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise UserError(f"--threads requires an integer, such as 2 ({error.message}).") from None
    return options.threads, remaining_arguments


def _print_error(message: str) -> None:
    print(f"sa-yolo: {message}", file=sys.stderr)
