"""Edits an audit's tables, makes decisions on it, and reads what `pack` then writes."""

import csv

import facenoise
from facenoise.cleaning.decisions import Decision
from facenoise.cleaning.reviewing import Review
from facenoise.data.formats.opening import open_photos


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def save(path, rows, encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(rows)


def edit(path, key, /, **cells):
    header, *rows = table(path)
    (row,) = (row for row in rows if row[header.index("path" if "path" in header else "label")] == key)
    for column, value in cells.items():
        row[header.index(column)] = value
    save(path, [header, *rows])


def decide(folder, *decisions, data=None):
    """Each decision is (path or name, action), and perhaps another name or a face's number. Return the review."""
    review = Review(folder, data)
    paths = review.data.images.paths.tolist()
    for subject, action, *other in decisions:
        labels = review.record.keys
        if action == "create":
            decision = Decision("identity", len(labels), action, name=subject)
        elif action == "rename":
            decision = Decision("identity", labels.index(subject), action, name=other[0])
        elif action == "face":
            decision = Decision("image", paths.index(subject), action, *other)
        elif subject in paths:
            decision = Decision("image", paths.index(subject), action, *map(labels.index, other))
        elif subject:
            decision = Decision("identity", labels.index(subject), action, *map(labels.index, other))
        else:
            decision = Decision("set", 0, action)
        review.decide([decision])
    return review


def packed_labels(data, audit, out, **options):
    """Pack records, and return the label that was written for each source path."""
    facenoise.pack(data, out, audit=audit, **options)
    packed = open_photos(out)
    return {packed.images.source_name(i): packed.classes[label] for i, label in enumerate(packed.labels)}
