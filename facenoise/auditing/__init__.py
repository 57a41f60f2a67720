"""Turns embedded faces into verdicts, and writes an audit's tables.

The work goes through these files in order:

1. `whole_set.py` embeds every face of a set, and `choosing.py` chooses one face for each photo.
2. `judging.py` produces the `Audit` of `verdicts.py`, with the next two steps.
3. `labelled.py` judges the labels with the noise model.
4. `new_identities.py` sorts the rejected faces, and those without a label, into people.
"""
