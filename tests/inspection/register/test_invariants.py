"""A stateful property test: after any sequence of surveys, decisions, file changes and kills, no defect is lost."""

import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import sa_yolo
from tests.inspection.register.support import (
    BOX,
    LARGE_BOX,
    add_decision,
    draw_scene,
    geotag_image,
    read_files,
    read_findings,
    save_jpeg,
    write_results,
)

# Each scene has its own class, which identifies its row.
SCENES = ("oil", "broken", "rust")
outcomes = st.tuples(*[st.sampled_from(["detected", "detected", "grown", "missed", "not photographed"])] * len(SCENES))


class SimulatedKill(BaseException):
    """Not a KeyboardInterrupt, so nothing completes the replacement."""


@dataclass
class ExpectedDefect:
    defect_id: str | None = None
    status: str = "unchecked"
    change: str = "new"
    severity: str = ""
    is_decided_now: bool = False
    rejected_box: tuple | None = None


class RegisterMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.previous_directory = Path.cwd()
        os.chdir(tempfile.mkdtemp(dir="."))
        self.step_count = 0
        self.survey_count = 0
        self.defects = {}
        self.boxes = dict.fromkeys(SCENES, BOX)
        self.sources = {}  # of this survey's detections that have no decision yet
        self.report = self.since = None
        self.numbers = {}
        self.image_directories = []

    def teardown(self):
        os.chdir(self.previous_directory)

    def create_name(self, prefix):
        self.step_count += 1
        return f"{prefix}-{self.step_count}"

    def run_report(self, **options):
        earlier_files = self.since and read_files(self.since)
        sa_yolo.report(self.results, self.report, since=self.since, images=self.image_directories, **options)
        assert earlier_files == (self.since and read_files(self.since))

    @initialize()
    def run_first_survey(self):
        self.run_survey(("detected", "detected", "missed"), 0, True)

    @rule(outcomes=outcomes, shift=st.integers(0, 2), has_content_ids=st.booleans())
    def run_survey(self, outcomes, shift, has_content_ids):
        """Every survey overwrites the same paths, each time with another scene."""
        self.survey_count += 1
        images, self.sources, self.numbers = {}, {}, {}
        for index, (name, outcome) in enumerate(zip(SCENES, outcomes, strict=True)):
            self.boxes[name] = box = LARGE_BOX if outcome == "grown" else self.boxes[name]
            source = f"camera/DJI_000{(index + shift) % len(SCENES)}.jpg"
            is_detected = outcome in ("detected", "grown")
            if outcome != "not photographed":
                images[source] = draw_scene(index, self.survey_count, box), [(name, box)] * is_detected
            if is_detected:
                self.sources[name] = source
            self.expect_outcome(name, outcome, is_detected)
        self.results, self.since, self.report = self.create_name("found"), self.report, self.create_name("report")
        write_results(self.results, images, has_content_ids)
        self.run_report()

    def expect_outcome(self, name, outcome, is_detected):
        defect = self.defects.get(name)
        if defect is None:
            if is_detected:
                self.defects[name] = ExpectedDefect(change="new" if self.survey_count > 1 else "")
            return
        defect.is_decided_now = False
        defect.change = "still there" if is_detected else {"missed": "not seen again"}.get(outcome, outcome)
        if is_detected and defect.status == "repaired":
            defect.status, defect.change = "unchecked", "reopened"
        if is_detected and defect.status == "rejected" and self.boxes[name] != defect.rejected_box:
            defect.status = "unchecked"

    @precondition(lambda self: self.sources)
    @rule(data=st.data(), status=st.sampled_from(["accepted", "rejected"]))
    def review_detection(self, data, status):
        name = data.draw(st.sampled_from(sorted(self.sources)))
        severity = "high" if status == "accepted" else None
        add_decision(self.results, self.sources.pop(name), status, (name, self.boxes[name]), severity=severity)
        defect = self.defects[name]
        defect.severity = severity or defect.severity
        if defect.status in ("unchecked", "rejected"):
            defect.status, defect.rejected_box = status, self.boxes[name]
        self.run_report()

    @rule(data=st.data())
    def repair_defect(self, data):
        defect = self.defects[data.draw(st.sampled_from(sorted(self.defects)))]
        sa_yolo.update_defects(self.report, defect.defect_id, "repaired", reviewer="crew")
        defect.status, defect.is_decided_now = "repaired", True

    @rule(action=st.sampled_from(["rename", "move", "overwrite", "delete", "geotag"]))
    def change_images(self, action):
        for path in sorted(Path("camera").glob("*.jpg")):
            if action == "geotag":
                geotag_image(path)
            elif action == "overwrite":
                save_jpeg(path, draw_scene(99, self.step_count))
            elif action == "rename":
                path.rename(path.with_stem(self.create_name("renamed")))
            elif action == "delete":
                path.unlink()
        if action == "move" and Path("camera").exists():
            self.image_directories.append(shutil.move("camera", self.create_name("archive")))
        self.run_report()

    @rule()
    def move_results_and_report(self):
        self.results = shutil.move(self.results, self.create_name("moved"))
        self.report = shutil.move(self.report, self.create_name("moved"))
        self.run_report()

    @rule(rename_count=st.integers(0, 16), error=st.sampled_from([SimulatedKill, KeyboardInterrupt]))
    def interrupt_report(self, rename_count, error):
        renames = iter(range(rename_count + 1))

        def replace_or_raise(source, target):
            if next(renames, None) == rename_count:
                raise error
            os.replace(source, target)

        with suppress(error), mock.patch.object(Path, "replace", replace_or_raise):
            self.run_report()
        self.check_report()
        self.run_report()

    @invariant()
    def check_report(self):
        rows = read_findings(self.report)
        actual = {row["class"]: (row["status"], row["change"], row["severity"]) for row in rows}
        assert len(rows) == len(actual)
        assert actual == {
            name: (defect.status, defect.change, defect.severity)
            for name, defect in self.defects.items()
            if defect.status in ("unchecked", "accepted")
            or defect.is_decided_now
            or not defect.change.startswith("not ")
        }
        for row in rows:
            defect = self.defects[row["class"]]
            defect.defect_id = defect.defect_id or row["defect_id"]
            assert row["defect_id"] == defect.defect_id
            assert row["id"] == self.numbers.setdefault(row["defect_id"], row["id"])
            assert Path(self.report, row["crop"]).is_file()


TestRegisterInvariants = RegisterMachine.TestCase
TestRegisterInvariants.settings = settings(
    max_examples=12, stateful_step_count=14, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
