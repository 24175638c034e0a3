"""`sa-yolo check` and `sa_yolo.check`."""

import json
from pathlib import Path

import pytest

from sa_yolo import UserError
from sa_yolo.data.curation.check import check
from tests.data.sets import BOXES, make_voc_xml, write_file, write_image, write_single_image_dataset
from tests.support import run_cli, run_failing_cli


def test_check_cli_matches_python_api(capsys):
    for seed, (directory, box) in enumerate(zip(("north", "south"), BOXES, strict=True)):
        write_image(f"{directory}/a.jpg", seed)
        write_file(f"{directory}/a.xml", make_voc_xml([box]))
    write_image("south/b.jpg")
    result = check(["set/north", "set/south"], rename={"leak": "oil"})
    assert capsys.readouterr().out == ""
    assert result.classes == ["oil", "rust"]
    assert [str(problem) for problem in result.problems] == ["south/b.jpg: left out: no label file"]
    assert [entry["unlabelled_classes"] for entry in result.images] == [["rust"], ["oil"]]
    for paths in (["set/north", "set/south"], ["--data.path", "set/north", "--data.path=set/south"]):
        run_cli("check", *paths, "--data.rename", "leak=oil", "--json")
        assert json.loads(capsys.readouterr().out) == result.as_json()
    run_cli("check", "set/north", "set/south", "--quick")
    assert "south does not label 'leak'" in capsys.readouterr().out


def test_check_groups_problems_by_cause(capsys):
    for index in range(9):
        write_image(f"pole {index}.jpg", index)
        write_file(f"pole {index}.xml", make_voc_xml([BOXES[0]] * (index % 2) + [("leak", 50, 5, 65 + index % 3, 20)]))
    write_image("not yet.jpg")
    run_cli("check", "set", "--quick")
    output = capsys.readouterr().out
    assert "9 of one kind" in output
    assert output.count("clipped") == 3
    assert "not yet.jpg" in output
    run_cli("check", "set", "--quick", "--all")
    assert capsys.readouterr().out.count("clipped") == 9

    for index in range(9):
        write_file(f"pole {index}.xml", make_voc_xml(size=(10**index, 9)))
    message = run_failing_cli(capsys, "check", "set")
    assert "9 of one kind" in message
    assert message.count(".xml") == 3
    assert run_failing_cli(capsys, "check", "set", "--all").count(".xml") == 9


@pytest.mark.parametrize("out", ["set", "set/images"])
def test_check_rejects_output_inside_dataset(out):
    write_single_image_dataset("yolo")
    with pytest.raises(UserError, match="Choose a new directory"):
        check("set/data.yaml", out=out)
    assert not list(Path("set").rglob("*.png"))
