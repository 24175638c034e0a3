"""The HTML report. Plots and logs are embedded, so it can be sent as a single file."""

import base64
from html import escape
from pathlib import Path

from benchmarks.gpu_check import verdicts
from benchmarks.gpu_check.step_runner import PASSED, StepResult, read_log_tail

_LOG_LINES = 80
_RUN_PLOTS = {"fit": "training.png", "test": "test_pr_curves.png"}  # their other plots show the user's images
_DRY_RUN_NOTICE = "This is a dry run on a CPU at tiny sizes. Its results are meaningless, and no target applies."
_CLOCKS = (
    "The <b>wall</b> clock is the time that a caller waits, with Python's overhead. The <b>graph</b> clock is the "
    "GPU's work alone, replayed as a CUDA graph."
)
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em; color: #1c2128 }
h2 { margin-top: 2em; border-bottom: 1px solid #d0d7de }
h3 { font-size: 1em; margin-bottom: 0.3em }
.table { overflow-x: auto }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: 3px 9px; border-bottom: 1px solid #e4e8ec; text-align: right; white-space: nowrap }
th:first-child, td:first-child { text-align: left }
img { display: block; max-width: 100%; max-height: 1300px; margin: 1em 0 }
pre { background: #f5f7f9; padding: 0.8em; overflow-x: auto; font-size: 12px }
.good { color: #146c2e }
.bad { color: #b3261e; font-weight: 600 }
.notice { background: #fff4ce; padding: 0.6em 1em }
"""


def render_page(machine: dict[str, str], results: list[StepResult], work_directory: Path, dry_run: bool) -> str:
    """Return the HTML: the machine, the verdicts, an overview of the steps, and each step's results."""
    title = escape(f"sa_yolo on {machine['device']}")
    body = [f"<h1>{title}</h1>"]
    if dry_run:
        body.append(f'<p class="notice">{_DRY_RUN_NOTICE}</p>')
    versions = ", ".join(f"{name} {value}" for name, value in machine.items() if name != "device")
    body.append(f"<p>{escape(versions)}</p>")
    body += _render_verdicts({result.name for result in results}, work_directory, dry_run)
    body.append(_render_overview(results))
    for result in results:
        body += _render_section(result, work_directory)
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{title}</title>'
    return "\n".join(['<!doctype html><html lang="en">', head, f"<style>{_STYLE}</style>", *body, "</html>\n"])


def _render_verdicts(step_names: set[str], work_directory: Path, dry_run: bool) -> list[str]:
    colours = {} if dry_run else {True: "good", False: "bad"}
    return [
        f'<p class="{colours.get(is_met, "")}">{escape(text)}</p>'
        for is_met, text in verdicts.list_verdicts(step_names, work_directory)
    ]


def _render_overview(results: list[StepResult]) -> str:
    lines = ["<table><tr><th>Step</th><th>Outcome</th><th>Seconds</th></tr>"]
    for result in results:
        link = f'<a href="#{result.name}">{escape(result.title)}</a>'
        status = f'<td class="{"good" if result.status == PASSED else "bad"}">{result.status}</td>'
        lines.append(f"<tr><td>{link}</td>{status}<td>{result.seconds:.0f}</td></tr>")
    return "\n".join([*lines, "</table>"])


def _render_section(result: StepResult, work_directory: Path) -> list[str]:
    directory = work_directory / result.name
    lines = [f'<h2 id="{result.name}">{escape(result.title)}</h2>']
    if result.status != PASSED:
        lines.append(f'<p class="bad">This step did not pass: {result.status}. Its log is below.</p>')
    tables = verdicts.read_tables(directory)
    if any("clock" in header for header, *_ in tables.values()):
        lines.append(f"<p>{_CLOCKS}</p>")
    for title, cells in tables.items():
        lines += [f"<h3>{escape(title)}</h3>", _render_table(cells)]
    for path in sorted(directory.glob(_RUN_PLOTS.get(result.name, "*.png"))):
        encoded = base64.b64encode(path.read_bytes()).decode()
        lines.append(f'<img alt="{escape(path.stem)}" src="data:image/png;base64,{encoded}">')
    is_open = result.status != PASSED or not tables
    log = escape(read_log_tail(work_directory, result.name, _LOG_LINES))
    lines.append(f"<details{' open' if is_open else ''}><summary>Log</summary><pre>{log}</pre></details>")
    return lines


def _render_table(cells: list[list[str]]) -> str:
    header, *rows = cells
    lines = [_render_table_row("th", header), *(_render_table_row("td", row) for row in rows)]
    return '<div class="table"><table>' + "\n".join(lines) + "</table></div>"


def _render_table_row(tag: str, cells: list[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"
