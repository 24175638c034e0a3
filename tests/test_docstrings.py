import doctest
import importlib
from pathlib import Path

import pytest

import sa_yolo

PROJECT_DIRECTORY = Path(__file__).parents[1]


def list_modules_with_examples():
    for root, package in ((PROJECT_DIRECTORY, "sa_yolo"), (PROJECT_DIRECTORY / "kernels", "sa_yolo_kernels")):
        for path in sorted((root / package).rglob("*.py")):
            lines = path.read_text(encoding="utf-8").splitlines()
            if any(line.lstrip().startswith(">>>") and "+SKIP" not in line for line in lines):
                yield ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")


@pytest.mark.parametrize("module_name", list(list_modules_with_examples()))
def test_docstring_examples_pass(module_name):
    results = doctest.testmod(importlib.import_module(module_name), extraglobs={"sa_yolo": sa_yolo})
    assert results.attempted > 0
    assert results.failed == 0
