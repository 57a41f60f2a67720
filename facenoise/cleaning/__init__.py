"""Applies an audit, a user's decisions and an overlap to a data set.

`packing.py` is the entry point. For an audit, the work goes through these files in order:

1. `opening.py` opens the audit's folder, and checks that it belongs to the data.
2. `edits.py` and `sample_edits.py` turn the user's edits of the tables into the decisions of `decisions.py`.
3. `record.py` reads the further decisions that a review stored.
4. `outcome.py` applies that one list to the audit, and `applying.py` records the result in the `Changes` of
   `changes.py`.

`merging.py` then applies an overlap to the same `Changes`. `reviewing.py` takes the same steps for `facenoise review`,
and `carrying.py` takes the decisions into a later audit.
"""
