import shutil
from pathlib import Path

import pytest
import torch
from lightning import Callback
from PIL import Image

import sa_yolo
from sa_yolo.core.boxes import compute_pairwise_iou
from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.data.formats import read_dataset
from sa_yolo.models.checkpoint import read_checkpoint
from sa_yolo.training.distillation import load_teacher
from sa_yolo.training.distillation_step import compute_feature_losses
from tests.models.weight_folders import write_weight_directory
from tests.support import TINY, TINY_SETTINGS, draw_stain_scene, run_failing_cli

SHORT = TINY_SETTINGS | {"batch_size": 4, "trainer": {"limit_train_batches": 2}, "verbose": False}


@pytest.fixture
def unlabelled(scenes):
    """Three images that no run was trained on, and a copy of a val image of `scenes`."""
    Path("unlabelled").mkdir()
    for number in range(3):
        Image.fromarray(draw_stain_scene(number)[0]).save(f"unlabelled/{'abc'[number]}.png")
    shutil.copy(next((scenes / "images/val").rglob("*.jpg")), "unlabelled/copy.jpg")
    return "unlabelled"


def compute_feature_loss(student, teacher):
    return compute_feature_losses([(student, teacher)])[0]


def test_feature_loss_is_low_for_linearly_predictable_teacher():
    student = torch.randn(8, 6, 12, 12, requires_grad=True)
    mixed = torch.einsum("bchw,cd->bdhw", student.detach(), torch.randn(6, 10)) + 5
    assert compute_feature_loss(student, mixed) < 0.01
    unrelated = torch.randn(8, 10, 12, 12)
    before = compute_feature_loss(student, unrelated)
    before.backward()
    assert before > 0.8
    assert compute_feature_loss(student - 100 * student.grad, unrelated) < before


def test_pseudo_labels_use_student_class_indices(trained, demo_scenes):
    teacher = load_teacher(str(trained / "best.ckpt"))
    ground_truth = [image for image in read_dataset(demo_scenes).splits["val"] if len(image.instances)][:8]
    unlabelled_images = [
        LabelledImage(image.path, image.width, image.height, Instances.create_empty()) for image in ground_truth
    ]
    labelled = teacher.add_pseudo_labels(
        unlabelled_images, ["rust", *teacher.checkpoint.metadata.class_names], torch.device("cpu")
    )
    assert {image.unlabelled_classes for image in labelled} == {(0,)}
    assert {label for image in labelled for label in image.instances.labels} == {1}
    hits = [
        compute_pairwise_iou(actual.instances.boxes[~actual.instances.ignored], expected.instances.boxes).max(initial=0)
        > 0.5
        for actual, expected in zip(labelled, ground_truth, strict=True)
    ]
    assert sum(hits) >= 4
    with pytest.raises(sa_yolo.UserError, match="has none of"):
        teacher.require_shared_class(["rust"])


def test_distillation_resumes_exactly_from_student_checkpoint(scenes, unlabelled):
    class KeepFirstEpoch(Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                trainer.strategy.checkpoint_io.wait()
                shutil.copy("run/last.ckpt", "first.ckpt")

    directory, _ = write_weight_directory("test_vit")
    distillation_settings = {"teacher": directory, "unlabelled": unlabelled}
    run = sa_yolo.fit(scenes, epochs=2, out="run", callbacks=[KeepFirstEpoch()], **distillation_settings, **SHORT)
    assert any("Unlabelled images: 3. Left out: 1" in note for note in run.notes)
    assert run.history[0]["train/feature_loss"] > 0
    saved = read_checkpoint(run.last)
    assert saved.weights.keys() == sa_yolo.build_model("sa-yolo11n", 1).state_dict().keys()
    assert [(credit["use"], credit["source"]) for credit in saved.metadata.pretrained] == [("teacher", directory.name)]

    resumed = read_checkpoint(sa_yolo.fit(resume="first.ckpt", out="resumed", verbose=False).last)
    torch.testing.assert_close(resumed.weights, saved.weights, rtol=0, atol=0)
    assert resumed.metadata.pretrained == saved.metadata.pretrained
    shutil.rmtree(directory)
    assert sa_yolo.evaluate(run.best, scenes, verbose=False).images == 4


def test_backbone_rate_applies_under_checkpoint_teacher(trained, demo_scenes, unlabelled):
    directory, model = write_weight_directory("test_convnext")
    settings = SHORT | {"pretrained": directory, "optimization": {"backbone_rate": 0}}
    distillation_settings = {"teacher": trained / "best.ckpt", "unlabelled": unlabelled}
    run = sa_yolo.fit(demo_scenes, epochs=1, **distillation_settings, **settings)
    saved = read_checkpoint(run.last)
    assert saved.spec.backbone == "test_convnext"
    torch.testing.assert_close(saved.load_model().get_pretrained_layers().model.stem_0.weight, model.stem[0].weight)
    assert saved.weights["backbone.project.p3.norm.bias"].any()
    assert [credit["use"] for credit in saved.metadata.pretrained] == ["backbone"]
    assert sa_yolo.DetectionModule.load_from_checkpoint(run.last).network.spec == saved.spec


def test_distillation_errors_name_remedy(scenes, trained, capsys):
    def run_failing_fit(*flags):
        return run_failing_cli(capsys, "fit", scenes, *TINY, *flags)

    assert "--model.pretrained none" in run_failing_fit("--model.pretrained=auto")
    assert "requires a teacher" in run_failing_fit("--data.unlabelled", scenes)
    assert "YOLO families" in run_failing_fit("--model.arch=ssd", "--model.teacher=dinov2")
    assert "no model file" in run_failing_fit("--model.teacher=missing.ckpt")
    assert "Omit one" in run_failing_fit("--model.init", trained / "best.ckpt", "--model.pretrained=resnet18")
    assert not Path("runs").exists()
