"""Out-of-distribution (OOD) detection: whether a run's images differ from the training images. It needs no torch.

`build_ood_profile` summarizes the training images during `fit`, and `OodDetector` compares a run with that profile.
"""

from sa_yolo.inference.ood.descriptors import compute_ood_descriptor
from sa_yolo.inference.ood.detection import OodDetector, OodResult
from sa_yolo.inference.ood.profile import add_val_scores, build_ood_profile

__all__ = ["OodDetector", "OodResult", "add_val_scores", "build_ood_profile", "compute_ood_descriptor"]
