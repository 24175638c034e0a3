"""The source must import on Python 3.12, which GPU images ship. These checks are static, so they need no 3.12."""

import ast
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import typeshed_client

from tests.support import ROOT

SOURCE_DIRECTORIES = [ROOT / name for name in ("sa_yolo", "kernels", "benchmarks", "tests")]
# 3.14 evaluates annotations lazily. 3.12 evaluates them on import, and fails on a forward reference (F821), on a name
# imported under TYPE_CHECKING (TC004) and on a union with a string (TC010). Ruff always reports newer syntax.
RUFF_OPTIONS = ["--isolated", "--no-cache", "--ignore-noqa", "--target-version=py312", "--select=F821,TC004,TC010"]


def find_ruff_errors(directories):
    command = [sys.executable, "-m", "ruff", "check", "--quiet", "--output-format=concise", *RUFF_OPTIONS, *directories]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == bool(process.stdout), process.stderr
    return process.stdout.splitlines()


@cache
def get_search_context(version):
    return typeshed_client.get_search_context(version=version, search_path=[])


@cache
def get_stub_names(module_name, version):
    """Return the names in a standard library module's stub, or None if `version` has no such module."""
    return typeshed_client.get_stub_names(module_name, search_context=get_search_context(version))


def is_in_stdlib(dotted_name, version):
    module_name, _, attribute = dotted_name.rpartition(".")
    if module_name and attribute in (get_stub_names(module_name, version) or ()):
        return True
    return get_stub_names(dotted_name, version) is not None


def list_imported_names(tree):
    """Return the dotted name of each import, and of each attribute of an imported name."""
    dotted_names, bindings = set(), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                dotted_names.add(prefix + alias.name)
                local_name = alias.name.partition(".")[0]
                bindings[alias.asname or local_name] = prefix + (alias.name if alias.asname else local_name)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            root, _, attributes = ast.unparse(node).partition(".")
            if root in bindings:
                dotted_names.add(f"{bindings[root]}.{attributes}")
    return dotted_names


def find_newer_stdlib_names(directories):
    return [
        f"{path}: {name} is not in Python 3.12"
        for directory in directories
        for path in directory.rglob("*.py")
        for name in list_imported_names(ast.parse(path.read_bytes()))
        if name.partition(".")[0] in sys.stdlib_module_names
        and is_in_stdlib(name, sys.version_info[:2])
        and not is_in_stdlib(name, (3, 12))
    ]


def find_incompatibilities(directories):
    return find_ruff_errors(directories) or find_newer_stdlib_names(directories)


def test_source_is_compatible_with_python312():
    assert find_incompatibilities(SOURCE_DIRECTORIES) == []


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("class Node:\n    def clone(self) -> Node: ...", "F821"),
        ("def load(model: Model): ...\nclass Model: ...", "F821"),
        ("class Node:\n    parent: Node | None", "F821"),
        ("import typing\nif typing.TYPE_CHECKING:\n    from torch import Tensor\ndef run(x: Tensor): ...", "TC004"),
        ("def run(x: 'int' | None): ...", "TC010"),
        ("try: ...\nexcept OSError, ValueError: ...", "3.14"),
        ("message = t'text'", "3.14"),
        ("class Box[T = int]: ...", "3.13"),
        ("import annotationlib", "annotationlib"),
        ("from compression import zstd", "compression.zstd"),
        ("from typing import TypeIs", "typing.TypeIs"),
        ("import os\nos.process_cpu_count()", "os.process_cpu_count"),
        ("import copy as copying\ncopying.replace", "copy.replace"),
        ("import concurrent.futures\nconcurrent.futures.InterpreterPoolExecutor", "InterpreterPoolExecutor"),
    ],
)
def test_find_incompatibilities_detects_newer_feature(tmp_path, source, expected):
    Path("module.py").write_text(source)
    assert expected in "\n".join(find_incompatibilities([tmp_path]))
