"""After any sequence of user operations, no metric includes an image that the model has used.

The test tracks usage independently, by image ids that the library never reads.
"""

import json
import shutil
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import sa_yolo
from sa_yolo import UserError
from sa_yolo.data.curation.provenance import ProvenanceRecord, merge_provenance
from sa_yolo.data.curation.split_command import split
from tests.data import albums
from tests.data.albums import get_image_ids, get_provenance, prepare_for_models
from tests.support import TINY_SETTINGS

pytestmark = pytest.mark.usefixtures("fast_stratification")
STEPS = (
    "fit_model",
    "fine_tune_model",
    "distil_model",
    "resume_run",
    "calibrate_model",
    "export_model",
    "add_images",
    "edit_images",
    "copy_images",
    "split_images",
    "create_subset",
)


class TrackedModel(NamedTuple):
    provenance_record: ProvenanceRecord
    trained: frozenset = frozenset()
    seen: frozenset = frozenset()  # used for training, epoch selection or calibration


class Workspace:
    """One user's images and models. Each step takes an integer that varies its effect."""

    def __init__(self):
        albums.add_images("set", range(12))
        self.image_count = 12
        self.path = "set"
        self.models = []
        self.edited = set()
        self.fit_model(0)

    def fit_model(self, seed, *parents, resumes=False):
        run = prepare_for_models(
            self.path, "fit", *(parent.provenance_record for parent in parents), seed=seed, resumes=resumes
        )
        trained = frozenset(get_image_ids(run, "train")).union(*(parent.trained for parent in parents))
        assert not get_image_ids(run, "val") & trained
        seen = trained.union(get_image_ids(run, "val"), *(parent.seen for parent in parents))
        self.models.append(TrackedModel(get_provenance(run), trained, seen))

    def fine_tune_model(self, seed):
        self.fit_model(seed, self.models[-1])

    def distil_model(self, seed):
        self.fit_model(seed, self.models[-1], self.models[seed % len(self.models)])

    def resume_run(self, seed):
        self.fit_model(seed, self.models[-1], resumes=True)

    def calibrate_model(self, _):
        model = self.models[-1]
        run = prepare_for_models(self.path, "calibrate", model.provenance_record)
        assert not get_image_ids(run, "val") & model.trained
        self.models.append(TrackedModel(get_provenance(run), model.trained, model.seen | get_image_ids(run, "val")))

    def export_model(self, _):
        model = self.models[-1]
        self.models.append(
            model._replace(provenance_record=ProvenanceRecord(merge_provenance([model.provenance_record]), {}))
        )

    def add_images(self, extra_count):
        albums.add_images("set", range(self.image_count, self.image_count + 1 + extra_count))
        self.image_count += 1 + extra_count
        self.path = "set"

    def edit_images(self, edit_index):
        edit = albums.EDITS[edit_index % len(albums.EDITS)]
        if edit not in self.edited:
            self.edited.add(edit)
            for path in albums.list_image_paths("set"):
                edit(path)
        self.path = "set"

    def copy_images(self, offset):
        for path in albums.list_image_paths("set")[offset::6]:
            duplicate = path.with_stem(f"{path.stem} copy")
            shutil.copy(path, duplicate)
            albums.mirror_image(duplicate)
        self.path = "set"

    def split_images(self, seed):
        self.path = split("set", ratios=(2, 1, 1), seed=seed).folder

    def create_subset(self, offset):
        self.path = tempfile.mkdtemp(dir=".")
        albums.add_images(self.path, range(offset, self.image_count + 2, 2))

    def evaluate_model(self):
        """Return the number of evaluated images."""
        model = self.models[-1]
        try:
            evaluated_ids = get_image_ids(prepare_for_models(self.path, "test", model.provenance_record), "test")
        except UserError:
            return 0
        assert not evaluated_ids & model.seen
        return len(evaluated_ids)


@settings(max_examples=20)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 5)), min_size=3, max_size=7))
@example(
    [
        ("add_images", 5),
        ("edit_images", 4),
        ("fine_tune_model", 1),
        ("create_subset", 0),
        ("calibrate_model", 0),
        ("export_model", 0),
        ("split_images", 2),
    ]
)
def test_metrics_never_include_used_images(steps):
    with chdir(tempfile.mkdtemp(dir=".")):
        workspace = Workspace()
        for name, argument in steps:
            with suppress(UserError):  # a rejected step cannot inflate a metric
                getattr(workspace, name)(argument)
            workspace.evaluate_model()

        # Rejecting everything would pass the checks above, so require that all new images are evaluated.
        new_ids = range(1000, 1000 + workspace.image_count + 3)
        workspace.path = "everything"
        albums.add_images(workspace.path, [*range(workspace.image_count + 2), *new_ids])
        assert workspace.evaluate_model() == workspace.image_count + 2 + len(new_ids) - len(workspace.models[-1].seen)


def test_checkpoints_propagate_provenance():
    settings_overrides = TINY_SETTINGS | {"epochs": 1, "verbose": False}

    def read_split_ids(run, name):
        return {int(Path(line).stem.split()[0]) for line in Path(run, f"split/{name}.txt").read_text().splitlines()}

    albums.add_images("set", range(10))
    first = sa_yolo.fit("set", out="one", **settings_overrides)
    for path in albums.list_image_paths("set"):
        albums.mirror_image(path)
        albums.rename_image(path)
    albums.add_images("set", range(10, 20))
    second = sa_yolo.fit("set", init=str(first.best), out="two", **settings_overrides)
    assert all(read_split_ids("one", name) < read_split_ids("two", name) for name in ("train", "val", "test"))

    albums.add_images("site", [min(read_split_ids("one", "train")), 100, 101])
    calibration = sa_yolo.calibrate(second.best, "site", verbose=False)
    assert calibration.scores.images == 2
    albums.add_images("everything", [*range(20), *range(100, 125)])
    scores = sa_yolo.evaluate(calibration.checkpoint, "everything", out="scores", verbose=False)
    assert scores.images == len(read_split_ids("two", "test")) + 23
    assert json.loads(Path("scores/metrics.json").read_text())["left_out_images"] == 20
