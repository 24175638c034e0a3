"""Visualizations of the image regions that drive a model's detections."""

from sa_yolo.explain.explainer import Explainer, Explanation

__all__ = ["Explainer", "Explanation"]
