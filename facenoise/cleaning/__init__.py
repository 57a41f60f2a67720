"""Applies an audit, a user's decisions and an overlap to a data set.

`packing.py` is the entry point. For an audit, the work goes through these files in order:

1. `opening.py` opens the audit's folder, and checks that it belongs to the data.
2. `edits.py` and `sample_edits.py` read the tables, with the user's edits.
3. `decisions.py` overrules those with the decisions of a review.
4. `applying.py` works out each image's final label, and records it in the `Changes` of `changes.py`.

`merging.py` then applies an overlap to the same `Changes`.
"""
