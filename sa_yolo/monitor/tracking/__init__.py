"""Follow the detections in one view, and confirm changes from the detections and the pixels together.

`frames` samples aligned patches, `appearance` compares them, `tracks` is the stored state, `rules` decides one track's
changes, and `tracker` assigns detections to tracks.
"""
