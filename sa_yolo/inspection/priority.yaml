# Open defects are sorted by the first rule, ties by the next, and so on. A rule that is left out is not used.
order: [severity, growth, size, age, criticality, status, score]
# An unrated defect may be severe, so it comes before one that a reviewer rated low.
severities: [high, medium, unrated, low]
# Areas, and growth factors, tie within bands of this ratio.
band_ratio: 2
