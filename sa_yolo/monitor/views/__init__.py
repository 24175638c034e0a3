"""Decide which of a camera's views an image shows, and whether the camera can see.

`texture` compares two aligned images cell by cell, `matching` aligns an image with a view's references, `selection`
chooses among the views, and `health` confirms a camera's state over several images.
"""
