"""Find the configs that ship with the package."""

from pathlib import Path

from sa_yolo.core.errors import UserError

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, and beside it in a checkout.
CONFIG_DIRECTORY = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
STUDY_DIRECTORY, TRACKING_DIRECTORY = CONFIG_DIRECTORY / "studies", CONFIG_DIRECTORY / "tracking"


def list_shipped_configs(directory: Path = CONFIG_DIRECTORY) -> list[str]:
    return sorted(path.stem for path in directory.glob("*.yaml"))


def find_config(name_or_file: str, directory: Path = CONFIG_DIRECTORY, option_name: str = "--config") -> Path:
    if Path(name_or_file).is_file():
        return Path(name_or_file)
    if name_or_file.removesuffix(".yaml") in list_shipped_configs(directory):
        return directory / f"{name_or_file.removesuffix('.yaml')}.yaml"
    raise UserError(
        f"{option_name} {name_or_file} is not a file, nor one of {', '.join(list_shipped_configs(directory))}."
    )
