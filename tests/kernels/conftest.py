import importlib.util

import pytest


@pytest.fixture(autouse=True)
def faster_interpreter(monkeypatch):
    """Patch `triton.language` once per launch. The interpreter repeats it for every call of a helper function."""
    if importlib.util.find_spec("triton") is None:
        return
    interpreter = importlib.import_module("triton.runtime.interpreter")
    patch_language = interpreter._patch_lang

    def patch_kernel_language(function):
        is_kernel = function.__name__.endswith(("_forward", "_backward"))
        is_helper = function.__module__.startswith("sa_yolo_kernels") and not is_kernel
        return None if is_helper else patch_language(function)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_kernel_language)
