"""Image registration, which identifies the boxes that show the same object. `association` is the entry point.

A `scene` holds an image's `features` and `patches`. Near-identical images form one of the `views`. `pair_selection`
ranks pairs of views, `alignment` or `zoom` registers a pair, `box_matching` matches its boxes, and `grouping` merges
the matches, subject to the `position_veto`. `comparison` applies the same steps between surveys, with `changes`.
"""
