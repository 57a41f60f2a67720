"""Measures whether adding each mirror image's embedding would make the audit more accurate, on LFW with 40% noise."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from audit_accuracy import cases, measure, open_lfw, row_numbers, show

from facenoise.data.images import TEXT, FileImages, Selection
from facenoise.data.loading.loader import ImageLoader
from facenoise.devices import CPU
from facenoise.embedding.conventions import ModelOptions
from facenoise.embedding.embedders import ImageEmbedder
from facenoise.embedding.opening import open_embedder

STRANGERS = 1500  # Only this many images of unlisted people are embedded, which is enough for the open-set noise.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lfw", type=Path, help="an .npz of LFW's paths and embeddings")
    parser.add_argument("images", type=Path, help="LFW's crops")
    parser.add_argument("model", type=Path, help="an embedder that takes RGB")
    parser.add_argument("--scaling", default="-1..1")
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(10, 15)))
    options = parser.parse_args()
    lfw = open_lfw(options.lfw)
    is_listed = lfw.listed[lfw.data.labels]
    used = np.flatnonzero(is_listed | ((~is_listed).cumsum() <= STRANGERS))
    lfw = lfw._replace(data=lfw.data.select(used))
    files = FileImages(options.images, lfw.paths.astype(TEXT))
    labelled = replace(lfw.data, images=Selection([files], row_numbers(lfw.data)))
    embedder = open_embedder(options.model, CPU, lambda: labelled, ModelOptions("rgb", options.scaling))

    assert isinstance(embedder, ImageEmbedder)
    batches = ImageLoader(files, CPU, 0).load(np.array_split(used, len(used) // 64))
    parts = [torch.stack([embedder.embed(inputs), embedder.embed(inputs.flip(3))]) for _, inputs in batches]
    plain, flipped = np.zeros((2, len(files), embedder.width()), np.float32)
    plain[used], flipped[used] = torch.cat(parts, dim=1).numpy()
    for noise in ("uniform", "web"):
        for title, rows in (("alone", plain), ("with the mirror image", plain + flipped)):
            show(f"{noise}, {title}", [{"F1": measure(*case)["F1"]} for case in cases(lfw, noise, options.seeds, rows)])


if __name__ == "__main__":
    main()
