"""Read YAML configuration files, with errors that name the file and the line."""

import re
from pathlib import Path
from typing import Any

import yaml

from sa_yolo.core.errors import UserError


class _ConfigLoader(yaml.SafeLoader):
    """Reads `1e-3` as a float, as the command line's parser does. YAML 1.1 reads it as a string."""


_ConfigLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


class _StrictKeyLoader(_ConfigLoader):
    """Keeps each key as it is written, such as `01` or `no`, and rejects a duplicate instead of dropping the first."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in keys:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark
                    )
                keys.add(key.value)
                key.tag = self.DEFAULT_SCALAR_TAG
        return node


def read_yaml_mapping(path: Path, example_key: str = "model", has_strict_keys: bool = False) -> dict[str, Any]:
    """Return the top-level mapping of the YAML file at `path`. An empty file gives an empty one.

    Args:
        path: The file.
        example_key: A valid key, for the error message.
        has_strict_keys: Whether every key is read as a string, and must be unique.

    Raises:
        UserError: If the file is not valid YAML, or its top level is not a mapping.
    """
    try:
        content = yaml.load(path.read_bytes(), _StrictKeyLoader if has_strict_keys else _ConfigLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{path}{describe_syntax_error(error)}") from None
    if not isinstance(content, dict | None):
        raise UserError(f"{path} must contain a mapping with keys such as {example_key}, got {type(content).__name__}.")
    return content or {}


def describe_syntax_error(error: yaml.YAMLError) -> str:
    """Return the location and the cause of `error`, to follow a file's path in a message."""
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return f": invalid YAML: {str(error).splitlines()[0]}."
    mark = error.problem_mark
    # An unclosed bracket or quote is detected only at a later line.
    context = f" ({error.context} at line {error.context_mark.line + 1})" if error.context_mark else ""
    return f", line {mark.line + 1}, column {mark.column + 1}: invalid YAML: {error.problem}{context}."
