"""Measure a defect's area and growth. Nothing here depends on the register.

A `region` is a defect's extent in one image, and `growth` compares two of them, which `pixel_change` refines with
their images. A `scale` converts a region to square metres. It comes from a user's `marks`, or from an image's metadata.
"""
