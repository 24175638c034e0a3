"""The study file: a study's variants, and what is reported about them."""

import re
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import yaml

from sa_yolo.config.settings import flatten_settings
from sa_yolo.config.yaml_file import describe_syntax_error
from sa_yolo.core.errors import UserError
from sa_yolo.studies.columns import COLUMNS, EXPANSIONS

PICTURE_KINDS = ("detections", "heat_maps", "features")
# These are equal for every variant, because differences would otherwise not be paired.
SHARED_SETTINGS = (
    "seed_everything",
    "data.path",
    "data.format",
    "data.rename",
    "data.synthetic_scenes",
    "data.split_ratios",
)


@dataclass(frozen=True)
class Study:
    """The keys of a study file, which docs/studies.md explains."""

    name: str
    title: str = ""
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)  # each variant's `fit` options
    baseline: str = ""
    columns: list[str] = field(default_factory=lambda: ["precision", "recall", "map50", "map50_95"])
    pictures: list[str] = field(default_factory=list)
    recipe: str = "default"
    settings: dict[str, Any] = field(default_factory=dict)  # overridden by the variants and by the user's options
    seeds: int = 3
    split: str = "test"
    resplits: bool = False
    trains: bool = True


class _StudyLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Keep keys as strings, so that a variant may be named `no` or `0.10`, and reject duplicate keys."""
        mapping = {}
        for key, value in node.value:
            name = str(key.value)
            if name in mapping:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1}: {name!r} appears twice")
            mapping[name] = self.construct_object(value, deep=True)
        return mapping


def read_study(path: Path) -> Study:
    """Read and validate a study file.

    Raises:
        UserError: If the file is not valid YAML, or not a valid study.
    """
    try:
        return _parse_study(yaml.load(path.read_bytes(), _StudyLoader), path)
    except yaml.MarkedYAMLError as error:
        raise UserError(f"{path}{describe_syntax_error(error)}") from None
    except (yaml.YAMLError, UserError) as error:
        raise UserError(f"{path}: {' '.join(str(error).split())}") from None


def _parse_study(content: Any, path: Path) -> Study:
    defaults = vars(Study(path.stem))
    known_keys = [study_field.name for study_field in fields(Study)[1:]]
    if not isinstance(content, dict) or not content.get("variants"):
        raise UserError("a study needs `variants`. `sa-yolo study ablation --print` shows one to copy.")
    for key, value in content.items():
        if key not in known_keys:
            raise UserError(f"{key!r} is not one of a study's keys, which are {', '.join(known_keys)}.")
        if isinstance(defaults[key], str) and isinstance(value, int | float):
            content[key] = str(value)
        elif type(value) is not type(defaults[key]):
            raise UserError(f"{key} must be a {type(defaults[key]).__name__}, not {value!r}.")

    variants = {
        name: flatten_settings({} if overrides is None else overrides)
        for name, overrides in content["variants"].items()
    }
    content |= {"variants": variants, "settings": flatten_settings(content.get("settings", {}))}
    study = Study(path.stem, **{"title": path.stem, "baseline": next(iter(variants))} | content)
    for key, selected, choices in (
        ("baseline", [study.baseline], list(variants)),
        ("split", [study.split], ["test", "val"]),
        ("pictures", study.pictures, PICTURE_KINDS if study.trains else ()),
        ("columns", study.columns, [*COLUMNS, *EXPANSIONS] if study.trains else _list_untrained_columns()),
    ):
        invalid = [value for value in selected if value not in choices]
        if invalid:
            raise UserError(f"{key} cannot have {invalid[0]!r} here. Choose from: {', '.join(choices) or 'nothing'}.")
    if study.seeds < 1 or not study.columns:
        raise UserError(
            f"a study needs at least one seed and one column, got seeds={study.seeds} and columns={study.columns}."
        )
    shared = [key for overrides in variants.values() for key in overrides if key in SHARED_SETTINGS]
    if shared:
        raise UserError(f"a variant cannot set {shared[0]}, because all variants share their images and seeds.")
    if len(set(map(get_directory_name, variants))) < len(variants):
        raise UserError("two variants' names differ only in case or punctuation, and would share a directory.")
    sibling_recipe = path.parent / study.recipe
    return replace(study, recipe=str(sibling_recipe)) if sibling_recipe.is_file() else study


def _list_untrained_columns() -> list[str]:
    return [name for name, column in COLUMNS.items() if not column.is_score]


def get_directory_name(variant: str) -> str:
    return re.sub(r"[^\w.]+", "-", variant.casefold().replace("+", " plus "))[:60].strip("-.") or "variant"
