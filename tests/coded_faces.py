"""Pictures that spell out a vector, and an ONNX model that reads it back: a perfect embedder with no weights."""

import csv

import cv2
import numpy as np
import onnx
from helpers import write
from onnx import TensorProto, helper

CELLS = 14  # Along a side. The right half mirrors the left, since an embedding adds the mirror image's.


def photo(person, number, size=112):
    """A PNG of the numbered `person`. The same two numbers give the same picture."""
    face = np.random.default_rng(person).normal(size=(CELLS, CELLS // 2))
    face += 0.7 * np.random.default_rng([person, number + 1]).normal(size=face.shape)
    levels = (128 + 35 * np.hstack([face, face[:, ::-1]])).clip(0, 255).astype(np.uint8)
    grey = cv2.resize(levels, (size, size), interpolation=cv2.INTER_NEAREST)
    return cv2.imencode(".png", cv2.cvtColor(grey, cv2.COLOR_GRAY2BGR))[1].tobytes()


def write_people(root, people, numbers=range(6), size=112):
    """Class folders. `people` gives each folder's person."""
    for name, person in people.items():
        for number in numbers:
            write(root / name / f"{number}.png", photo(person, number, size))
    return root


def write_reader(path):
    cell = 112 // CELLS
    nodes = [
        helper.make_node("ReduceMean", ["images"], ["grey"], axes=[1]),
        helper.make_node("AveragePool", ["grey"], ["cells"], kernel_shape=[cell, cell], strides=[cell, cell]),
        helper.make_node("Flatten", ["cells"], ["embeddings"]),
    ]
    images = helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", 3, 112, 112])
    embeddings = helper.make_tensor_value_info("embeddings", TensorProto.FLOAT, ["batch", CELLS**2])
    graph = helper.make_graph(nodes, "reader", [images], [embeddings])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path)
    return path


def records_of(path):
    """A CSV file's rows, each by heading."""
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
