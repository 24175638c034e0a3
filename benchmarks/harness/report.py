"""Common benchmark options, and the result files: NAME.csv with all measurements, and NAME.tables.json for display."""

import argparse
import csv
import importlib.metadata
import platform
from contextlib import suppress
from pathlib import Path
from typing import Any

from sa_yolo.config.settings import WandbSettings
from sa_yolo.io import files
from sa_yolo.io.tables import format_text_table

Row = dict[str, Any]
Tables = dict[str, list[Row]]  # by title


def build_argument_parser(description: str | None, has_efforts: bool = True) -> argparse.ArgumentParser:
    """Return a parser with the common options. `effort` is "full", "quick" or "tiny"."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, help="the output directory; by default a new one under runs/")
    parser.add_argument("--wandb", metavar="PROJECT", help="also log the results and the plot to Weights & Biases")
    if has_efforts:
        efforts = {"quick": "fewer cases and repeats", "tiny": "a smoke test; the results are meaningless"}
        for effort, help_text in efforts.items():
            parser.add_argument(f"--{effort}", dest="effort", action="store_const", const=effort, help=help_text)
        parser.set_defaults(effort="full")
    return parser


def create_output_directory(options: argparse.Namespace) -> Path:
    """Create and return the directory that --out names, or a new one under runs/."""
    directory = options.out or files.create_run_directory("bench")
    files.create_output_directory(directory)
    return directory.resolve()


class BenchmarkReport:
    """The results of the benchmark `name`.

    Example:
        report = Report("reading", options)
        report.finish(rows, {"Seconds to read a set": rows})
    """

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.name = name
        self.directory = create_output_directory(options)
        self.plot_path = self.directory / f"{name}.png"
        self._wandb_project = options.wandb

    def save(self, rows: list[Row], tables: Tables) -> None:
        """Write the result files. A long benchmark calls this repeatedly, so that an interrupted run leaves results."""
        machine = _describe_machine()
        with open(self.directory / f"{self.name}.csv", "w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, [*_list_columns(rows), *machine])
            writer.writeheader()
            for row in rows:
                rounded = {key: f"{value:.5g}" for key, value in row.items() if isinstance(value, float)}
                writer.writerow(row | rounded | machine)
        cells = {title: _format_cells(table) for title, table in tables.items() if table}
        files.write_json(self.directory / f"{self.name}.tables.json", cells)

    def finish(self, rows: list[Row], tables: Tables) -> None:
        """Write the result files, print the tables, and log to Weights & Biases if requested."""
        self.save(rows, tables)
        for title, table in tables.items():
            if table:
                print(f"{title}\n{format_text_table(_format_cells(table))}\n")
        print(f"Wrote {self.directory / self.name}.csv, on {get_device_name()}")
        if self._wandb_project:
            self._log_to_wandb(rows)

    def _log_to_wandb(self, rows: list[Row]) -> None:
        from sa_yolo.training.wandb_logging import open_wandb_logger

        machine = _describe_machine()
        columns = [*_list_columns(rows), *machine]
        values = [[(row | machine).get(column) for column in columns] for row in rows]
        with open_wandb_logger(
            WandbSettings(self._wandb_project, name=self.name), self.directory, "benchmark"
        ) as logger:
            logger.log_table(self.name, columns, values)
            if self.plot_path.exists():
                logger.log_image(f"{self.name}_plot", [str(self.plot_path)])


def get_device_name() -> str:
    """Return the GPU's name, or the CPU's if there is no GPU."""
    from sa_yolo.system import hardware  # a worker that times an export must not import torch with this file

    return hardware.get_device_name(hardware.get_default_device())


def _describe_machine() -> Row:
    machine = {"device": get_device_name(), "python": platform.python_version()}
    for package in ("torch", "triton", "ultralytics"):
        with suppress(importlib.metadata.PackageNotFoundError):
            machine[package] = importlib.metadata.version(package)
    return machine


def _list_columns(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def _format_cells(rows: list[Row]) -> list[list[str]]:
    """Format `rows` as text cells, with the header first."""
    columns = _list_columns(rows)
    return [columns, *([_format_value(row.get(column)) for column in columns] for row in rows)]


def _format_value(value: object) -> str:
    if value is None:
        return ""
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"
