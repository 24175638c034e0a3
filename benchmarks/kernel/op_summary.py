"""The tables and the plot of `benchmarks.kernel.op`."""

import statistics
from collections import defaultdict
from pathlib import Path

from matplotlib.ticker import LogLocator

from benchmarks.harness.report import Row, Tables, get_device_name
from sa_yolo.drawing.boxes import get_class_color
from sa_yolo.drawing.plotting import open_figure

FORWARD = "forward"
FORWARD_BACKWARD = "forward+backward"
COMPILED = "compiled"  # the faster of the compiled implementations
LARGE_MB = 16  # a smaller input's time is mostly that of launching the kernel
_LISTED_CASES = 6


def build_tables(rows: list[Row]) -> Tables:
    """Return the speedups over all cases, and the latency and memory of the first cases."""
    forward_backward = _filter_rows(rows, {"pass": FORWARD_BACKWARD})
    speeds = [row for clock in _list_distinct(rows, "clock") for row in _build_speedup_table(rows, clock)]
    return {
        "Speedup of the fused op over each baseline": speeds,
        "Forward and backward: median milliseconds": _build_case_table(forward_backward, "p50_ms"),
        "Forward and backward: peak MB": _build_case_table(
            _filter_rows(forward_backward, {"clock": "wall"}), "peak_mb"
        ),
    }


def plot_results(path: Path, rows: list[Row]) -> None:
    """Plot latency and memory against input size on the paper's grid, with a column for each layout."""
    rows = _filter_rows(rows, {"grid": 3})
    layouts = _list_distinct(rows, "layout")
    implementations = _list_distinct(rows, "form")
    panels = [
        (direction, clock, "p50_ms")
        for clock in _list_distinct(rows, "clock")
        for direction in (FORWARD, FORWARD_BACKWARD)
    ]
    panels.append((FORWARD_BACKWARD, "wall", "peak_mb"))
    with open_figure(path, (10, 2.8 * len(panels) + 0.8)) as figure:
        figure.suptitle(f"SimAMWS, grid 3, {rows[0]['dtype']}, on {get_device_name()}")
        grid = figure.subplots(len(panels), len(layouts), squeeze=False)
        for line_of_axes, (direction, clock, value) in zip(grid, panels, strict=True):
            for axes, layout in zip(line_of_axes, layouts, strict=True):
                for index, implementation in enumerate(implementations):
                    series = _filter_rows(
                        rows, {"layout": layout, "pass": direction, "clock": clock, "form": implementation}
                    )
                    series.sort(key=lambda row: row["input_mb"])
                    sizes = [row["input_mb"] for row in series]
                    colour = "black" if implementation == "sa_yolo" else get_class_color(index)
                    axes.loglog(sizes, [row[value] for row in series], ".-", color=colour, label=implementation)
                unit = "peak MB" if value == "peak_mb" else f"median ms ({clock})"
                axes.set(title=f"{direction}, {layout}", xlabel="input MB", ylabel=unit)
                for axis in (axes.xaxis, axes.yaxis):
                    axis.set_major_locator(LogLocator(subs=(1, 3)))
                    axis.set_major_formatter("{x:g}")
                    axis.set_minor_formatter("")
                axes.grid(alpha=0.3)
        figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)


def _build_speedup_table(rows: list[Row], clock: str) -> list[Row]:
    forward = _filter_rows(rows, {"pass": FORWARD, "clock": clock})
    forward_backward = _filter_rows(rows, {"pass": FORWARD_BACKWARD, "clock": clock})
    papers_grid = _filter_rows(forward_backward, {"grid": 3})
    large = [row for row in forward if row["input_mb"] >= LARGE_MB]
    large_forward_backward = [row for row in forward_backward if row["input_mb"] >= LARGE_MB]
    comparisons = {
        "forward+backward, eager": (forward_backward, "eager"),
        "forward+backward, eager, grid 3": (papers_grid, "eager"),
        "forward+backward, eager with split, grid 3": (papers_grid, "eager_split"),
        "forward+backward, torch.compile, grid 3": (papers_grid, COMPILED),
        "forward+backward, copy and addition, large inputs": (large_forward_backward, "copy"),
        "forward, eager": (forward, "eager"),
        "forward, copy, large inputs": (_filter_rows(large, {"streams": False}), "copy"),
        "forward, copy, large inputs, streaming": (_filter_rows(large, {"streams": True}), "copy"),
    }
    table = []
    for title, (selected, baseline_name) in comparisons.items():
        by_case = _group_by_case(selected, "p50_ms").values()
        ratios = [times[baseline_name] / times["sa_yolo"] for times in by_case if baseline_name in times]
        if ratios:
            columns = {"cases": len(ratios), "geometric mean": statistics.geometric_mean(ratios), "worst": min(ratios)}
            table.append({"rival": title, "clock": clock} | columns)
    return table


def _build_case_table(rows: list[Row], value: str) -> list[Row]:
    table = []
    for clock in _list_distinct(rows, "clock"):
        by_case = _group_by_case(_filter_rows(rows, {"clock": clock}), value)
        for (shape, layout, grid), implementations in list(by_case.items())[:_LISTED_CASES]:
            case = {"input": f"{shape}, {layout}, grid {grid}"}
            if value == "p50_ms":
                case["clock"] = clock
            table.append(case | implementations)
    return table


def _group_by_case(rows: list[Row], value: str) -> dict[tuple, dict[str, float]]:
    """Return each implementation's `value` for each case. `rows` must share one pass and one clock."""
    cases: dict[tuple, dict[str, float]] = defaultdict(dict)
    for row in rows:
        implementations = cases[row["shape"], row["layout"], row["grid"]]
        implementation = COMPILED if row["form"].startswith(COMPILED) else row["form"]
        implementations[implementation] = min(row[value], implementations.get(implementation, row[value]))
    return cases


def _filter_rows(rows: list[Row], criteria: Row) -> list[Row]:
    return [row for row in rows if criteria.items() <= row.items()]


def _list_distinct(rows: list[Row], column: str) -> list:
    return list(dict.fromkeys(row[column] for row in rows))
