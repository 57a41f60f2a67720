"""Turns embedded faces into verdicts, and writes an audit's tables.

Start with `whole_set.py`, which embeds a set, and `judging.py`, which produces the `Audit`.
"""
