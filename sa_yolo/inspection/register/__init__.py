"""The defect register: the stored facts of all surveys, from which each defect's state is derived.

`model` holds the facts, and `storage` and `pictures` store them. `update` adds a survey: it combines registers with
`union`, imports review decisions with `decisions`, and assigns observations to defects with `linking`. `state` derives
a defect's state and history, `actions` records a person's decision on a defect, and `migration` reads earlier reports.
`trends` and `survey_growth` compare a defect's areas, and `scales` carries a marked scale to its images.
`cameras` has the additions for an output directory of `watch`.
"""
