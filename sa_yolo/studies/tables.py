"""Write a study's results as CSV, Markdown and LaTeX."""

import csv
import io
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from sa_yolo.io.files import write_text
from sa_yolo.io.tables import escape_formula
from sa_yolo.studies.columns import get_column, get_column_group
from sa_yolo.studies.results import CONFIDENCE_LEVEL, PairedSummary, StudyResults

_LATEX_ESCAPES = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX_ESCAPES |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"} | {
    sign: f"\\{sign}" for sign in "&%$#_{}"
}


class StudyTable(NamedTuple):
    caption: str
    rows: list[list[str]]  # the first is the header


def write_study_tables(directory: Path, results: StudyResults, recipe: str, notes: list[str]) -> list[StudyTable]:
    """Write table.csv, runs.csv, table.md and table.tex to `directory`, and return the formatted tables."""
    _write_csv(directory / "table.csv", build_variant_rows(results, recipe))
    run_rows = [
        {"variant": run.variant, "seed": run.seed} | {key: metrics.get(key) for key in results.keys}
        for run, metrics in results.runs
    ]
    _write_csv(directory / "runs.csv", run_rows)

    tables = list(_generate_tables(results))
    title = results.study.title
    blocks = [f"# {_escape_markdown(title)}", *map(_escape_markdown, notes), *map(_format_markdown_table, tables)]
    write_text(directory / "table.md", "\n\n".join(blocks) + "\n")

    comments = [f"% {' '.join(note.split())}" for note in ["Needs the booktabs and graphicx packages.", *notes]]
    floats = [_format_latex_table(table, f"{title}. {table.caption}. Recipe: {recipe}.") for table in tables]
    write_text(directory / "table.tex", "\n".join([*comments, *floats]))
    return tables


def build_variant_rows(results: StudyResults, recipe: str) -> list[dict[str, Any]]:
    """Return the rows of table.csv, one for each variant. Scores are fractions, not percentages."""
    rows = []
    for variant in results.study.variants:
        runs = [metrics for run, metrics in results.runs if run.variant == variant]
        row = {"variant": variant, "architecture": runs[0]["architecture"] if runs else None, "recipe": recipe}
        row |= {"runs": len(runs), "failed": sum(run.variant == variant for run, _ in results.failures)}
        for key in results.keys:
            summary = results.summarise_variant(variant, key)
            names = [key, *(f"{key}_{name}" for name in PairedSummary._fields[1:] if get_column(key).is_paired)]
            row |= {name: None if math.isnan(value) else value for name, value in zip(names, summary, strict=False)}
        rows.append(row)
    return rows


def _generate_tables(results: StudyResults) -> Iterator[StudyTable]:
    study = results.study
    others = [variant for variant in study.variants if variant != study.baseline]
    for group in dict.fromkeys(map(get_column_group, results.keys)):
        keys = [key for key in results.keys if get_column_group(key) == group]
        prefix = f"{group[0].upper()}{group[1:]}: mean" if group else "Mean"
        rows = [
            [
                variant,
                str(len(results.list_runs(variant))),
                *(_format_mean(key, results.summarise_variant(variant, key)) for key in keys),
            ]
            for variant in study.variants
        ]
        yield StudyTable(f"{prefix} ± standard deviation", [["Variant", "Runs", *_get_titles(keys)], *rows])
        paired = [key for key in keys if get_column(key).is_paired]
        if others and paired:
            rows = [
                [name, *(_format_difference(key, results.summarise_variant(name, key)) for key in paired)]
                for name in others
            ]
            caption = (
                f"{prefix} difference from {study.baseline} [{CONFIDENCE_LEVEL:.0%} interval]; * where it excludes 0"
            )
            yield StudyTable(caption, [["Variant", *_get_titles(paired)], *rows])
    if study.resplits:
        keys = [key for key in results.keys if not get_column_group(key)]
        rows = [
            [run.variant, str(run.seed), *(_format_number(key, metrics.get(key)) for key in keys)]
            for run, metrics in results.runs
        ]
        yield StudyTable("Each split", [["Variant", "Seed", *_get_titles(keys)], *rows])


def _get_titles(keys: list[str]) -> list[str]:
    return [get_column(key).title for key in keys]


def _format_number(key: str, value: float | None, sign: str = "") -> str:
    column = get_column(key)
    return "-" if value is None or math.isnan(value) else f"{value * column.display_factor:{sign}z.{column.digits}f}"


def _format_mean(key: str, summary: PairedSummary) -> str:
    has_std = get_column(key).is_paired and not math.isnan(summary.std)
    return _format_number(key, summary.mean) + (f" ± {_format_number(key, summary.std)}" if has_std else "")


def _format_difference(key: str, summary: PairedSummary) -> str:
    difference, low, high = (_format_number(key, value, "+") for value in summary[2:])
    if math.isnan(summary.diff_low):
        return difference
    return f"{difference} [{low}, {high}] *" if summary.is_significant else f"{difference} [{low}, {high}]"


def _write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    def format_cell(value: Any) -> Any:
        if isinstance(value, str):
            return escape_formula(value)
        return f"{value:.6g}" if isinstance(value, float) else value

    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(format_cell, rows[0]))
    writer.writerows(map(format_cell, row.values()) for row in rows)
    content = text.getvalue()
    write_text(path, content if content.isascii() else f"\ufeff{content}")  # the BOM makes Excel read UTF-8


def _escape_markdown(text: str) -> str:
    """Escape Markdown. Lone brackets and a star between spaces are not markup, and stay unescaped for readability."""
    return re.sub(r"[\\`_<>|&~$#]|\](?=[(\[:])|\*(?=\S)", r"\\\g<0>", " ".join(text.split()))


def _format_markdown_table(table: StudyTable) -> str:
    titles, *rows = ([_escape_markdown(cell) for cell in row] for row in table.rows)
    lines = [f"| {' | '.join(cells)} |" for cells in [titles, ["---"] * len(titles), *rows]]
    return "\n".join([f"## {_escape_markdown(table.caption)}", "", *lines])


def _escape_latex(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(character, character) for character in " ".join(text.split()))


def _format_latex_table(table: StudyTable, caption: str) -> str:
    # The braces keep a leading [ or * from being read as an argument of the line break before it.
    titles, *rows = ("{}" + " & ".join(map(_escape_latex, row)) + r" \\" for row in table.rows)
    layout = "l" + "r" * (len(table.rows[0]) - 1)
    lines = [r"\begin{table*}", r"\centering\footnotesize", rf"\caption{{{_escape_latex(caption)}}}"]
    lines += [r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"]
    lines += [rf"\begin{{tabular}}{{{layout}}}", r"\toprule", titles, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}}", r"\end{table*}", ""])
