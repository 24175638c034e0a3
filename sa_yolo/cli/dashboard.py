"""`sa-yolo dashboard`."""

import os
from pathlib import Path
from typing import Any

import yaml

from sa_yolo.cli.arguments import CommandParser
from sa_yolo.config.shipped import TRACKING_DIRECTORY
from sa_yolo.core.errors import UserError
from sa_yolo.system.offline import import_offline

DEFAULT_LAYOUT_PATH = TRACKING_DIRECTORY / "dashboard.yaml"


def run_command(command: str, arguments: list[str]) -> None:
    parser = CommandParser(command)
    parser.add_argument("project", metavar="ENTITY/PROJECT")
    parser.add_argument("--layout", type=Path, default=DEFAULT_LAYOUT_PATH, help="an edited copy of %(default)s")
    options = parser.parse_args(arguments)
    entity, _, project = options.project.partition("/")
    if not (entity and project):
        parser.error(f"Expected ENTITY/PROJECT, such as my-team/sa-yolo, got {options.project!r}")

    from sa_yolo.training.wandb_logging import require_login

    workspaces = build_workspaces(options.layout, entity, project)
    require_login()
    for view in workspaces:
        try:
            print(f"{view.name}: {view.save().url}")
        except Exception as error:  # the client's errors share no narrower base class
            raise UserError(f"W&B did not save the view {view.name!r} in {options.project}: {error}") from None


def build_workspaces(layout: Path, entity: str, project: str) -> list[Any]:
    """Build a W&B workspace for each view in the YAML file `layout`."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    workspaces_api, panels = (import_offline(f"wandb_workspaces.{name}") for name in ("workspaces", "reports.v2"))
    curve_fields = {"step": "step", "lineKey": "lineKey", "lineVal": "lineVal"}
    panel_factories = {
        "lines": lambda keys: panels.LinePlot(x="epoch", y=keys),
        "bars": lambda key: panels.BarPlot(metrics=[key], groupby_aggfunc="mean", groupby_rangefunc="stddev"),
        "media": lambda key: panels.MediaBrowser(media_keys=[key]),
        "tables": lambda key: panels.WeavePanelSummaryTable(table_name=key),
        "pr_curves": lambda key: panels.CustomChart(
            query={"summaryTable": {"tableKey": key}}, chart_name="wandb/lineseries/v0", chart_fields=curve_fields
        ),
    }

    def build_view(
        name: str, job_type: str, sections: dict[str, dict[str, list[Any]]], group_by: str | None = None
    ) -> Any:
        built_sections = [
            workspaces_api.Section(
                name=title,
                panels=[panel_factories[kind](key) for kind in section for key in section[kind]],
                is_open=True,
            )
            for title, section in sections.items()
        ]
        groups = [workspaces_api.Metric("Group"), workspaces_api.Config(group_by)] if group_by else []
        runs = workspaces_api.RunsetSettings(filters=[workspaces_api.Metric("JobType") == job_type], groupby=groups)
        return workspaces_api.Workspace(
            entity=entity, project=project, name=name, sections=built_sections, runset_settings=runs
        )

    try:
        return [build_view(name, **content) for name, content in yaml.safe_load(layout.read_bytes()).items()]
    except (yaml.YAMLError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(
            f"{layout} is not a dashboard layout ({error}). Start from a copy of {DEFAULT_LAYOUT_PATH}."
        ) from None
