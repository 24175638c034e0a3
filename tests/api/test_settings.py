from dataclasses import fields

import docstring_parser
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from sa_yolo.api.config_parser import resolve_arguments, resolve_fit_settings, resolve_settings
from sa_yolo.cli.run_options import parse_run_options
from sa_yolo.config import settings as config
from sa_yolo.config.recipe import load_stored_recipe
from tests.support import run_cli, run_failing_cli, run_python


def test_parser_defaults_match_dataclasses():
    parsed = resolve_settings([])
    assert (parsed.model, parsed.data, parsed.wandb) == (
        config.ModelSettings(),
        config.DataSettings(),
        config.WandbSettings(),
    )
    assert resolve_settings(["default"]) == parsed


@pytest.mark.parametrize(
    ("configs", "flags", "expected_base"),
    [
        ([], [], ["best"]),
        (["wandb"], ["--data.batch_size=2", "--model.masks=false", "--model.second_look=false"], ["best"]),
        ([], ["--data.padding=square"], ["best", {"model.second_look": False}]),
        ([], ["--model.arch=sa-yolo11s"], []),
        ([], ["--model.pretrained=none"], []),
        ([], ["--model.teacher=none"], []),
        ([], ["--model.init=a.ckpt"], []),
        ([], ["--model.attention=none"], []),
        (["default"], [], []),
        (["small"], [], []),
        ([{"data": {"batch_size": 2}}], [], []),
    ],
)
def test_fit_defaults_to_best_without_recipe_or_network(configs, flags, expected_base):
    assert resolve_fit_settings(configs, flags) == resolve_settings([*expected_base, *configs], flags)


def test_python_and_command_line_share_default_recipe(capsys):
    settings, _ = resolve_arguments((), {"batch_size": 2}, is_fit=True)
    assert settings == resolve_settings(["best"], ["--data.batch_size=2"])
    assert resolve_arguments((), {"pretrained": "none"}, is_fit=True)[0].model == config.ModelSettings(
        pretrained="none"
    )
    with pytest.raises(SystemExit):
        run_cli("fit", "--print_config")
    assert "backbone: convnext_atto" in capsys.readouterr().out


@pytest.mark.parametrize(
    "kind", [config.ModelSettings, config.DataSettings, config.Optimization, config.Augmentation, config.LossGains]
)
def test_settings_have_help_text(kind):
    documented = {parameter.arg_name for parameter in docstring_parser.parse(kind.__doc__).params}
    assert {field.name for field in fields(kind)} <= documented


def test_stored_recipe_omits_machine_settings():
    flags = ["--data.workers=2", "--model.backend=torch", "--trainer.devices=2", "--wandb.project=x"]
    recipe = ["--trainer.precision=32", "--model.init=a.ckpt", "--trainer.gradient_clip_val=null"]
    stored = load_stored_recipe(resolve_settings([], flags + recipe).as_dict())
    assert resolve_settings([stored]) == resolve_settings([], recipe)


def test_stored_recipe_applies_legacy_defaults():
    old = resolve_settings([load_stored_recipe({"model": {"small_boxes": True}, "data": {"batch_size": 4}})])
    assert (old.model.pretrained, old.model.small_boxes, old.data.augmentation.square) == ("none", True, True)
    assert (old.data.batch_size, old.data.repeats, old.model.optimization.fresh_norm_steps) == (4, 1, 0)


NAMES = st.sampled_from(["1", "no", "null", "a.b", "a: b", "[x]", "ü ü", "0.10", "{", "#1"])


@hypothesis_settings(max_examples=12)
@given(st.lists(NAMES, min_size=1, max_size=2, unique=True), NAMES, NAMES)
def test_names_remain_strings_from_cli_to_checkpoint(directories, old, new):
    options = parse_run_options("fit", ["--epochs", "3", *directories, "--tile", f"--data.rename={old}={new}"])
    settings = resolve_settings([], options.build_flags(options.positionals))
    for resolved in (settings, resolve_settings([load_stored_recipe(settings.as_dict())])):
        assert resolved.data.path == config.DataSettings(path=directories).path
        assert (resolved.data.rename, resolved.trainer["max_epochs"]) == ({old: new}, 3)


def test_short_help_lists_valid_options_without_torch():
    program = "import sys; from sa_yolo.cli import main; main(['fit', '-h']); assert 'torch' not in sys.modules"
    lines = run_python("-c", program).splitlines()
    flags = [line.split()[0] for line in lines if line.startswith("  --")]
    assert 15 <= len(flags) <= 22
    known = config.flatten_settings(resolve_settings([]).as_dict())
    assert all(flag[2:] in known for flag in flags if "." in flag)


def test_full_help_lists_remaining_options(capsys):
    with pytest.raises(SystemExit):
        run_failing_cli(capsys, "test", "--help-all")
    text = " ".join(capsys.readouterr().out.split())
    assert "--trainer.gradient_clip_val" in text
    assert "grid x grid slices" in text


def test_cli_suggests_nearest_name(capsys):
    assert "Did you mean predict?" in run_failing_cli(capsys, "predcit")
    assert "Did you mean --int8?" in run_failing_cli(capsys, "export", "a.ckpt", "--in8")
