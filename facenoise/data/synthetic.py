"""Cartoon faces with distinct identities, for the demo and the tests. None is a real person's."""

import cv2
import numpy as np

from facenoise.data.dataset import Dataset
from facenoise.data.images import CROP, TEXT, MemoryImages, encode_jpeg
from facenoise.seeding import generator

_SCALE = 2  # Drawn large and shrunk, which smooths the edges.
_SKINS = np.array([(255, 224, 196), (228, 178, 140), (176, 122, 84), (98, 64, 44)])
_HAIRS = np.array([(22, 18, 16), (92, 56, 30), (168, 72, 32), (222, 188, 110), (190, 190, 195)])
_IRISES = np.array([(60, 36, 20), (120, 100, 40), (60, 130, 90), (70, 130, 210)])


def synthetic_faces(people: int, each: int, seed: int, group: str = "person") -> Dataset:
    """`each` pictures of each of `people`. Groups of different names share nobody."""
    encoded = [
        encode_jpeg(_photograph(_draw(generator(seed, group, person), shot), shot), quality=90)
        for person in range(people)
        for shot in (generator(seed, group, person, picture) for picture in range(each))
    ]
    classes = np.array([f"{group}_{person:04d}" for person in range(people)], TEXT)
    names = [f"{name}/{picture:02d}.jpg" for name in classes for picture in range(each)]
    return Dataset(MemoryImages(encoded, names), np.repeat(np.arange(people, dtype=np.int32), each), classes)


def _blend(palette: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    at = rng.uniform(0, len(palette) - 1)
    low = palette[int(at)]
    return low + (at % 1) * (palette[int(at) + 1] - low) + rng.normal(0, 7, 3)


def _draw(person: np.random.Generator, shot: np.random.Generator) -> np.ndarray:
    """What is drawn from `person` is the same in every picture of them; what is drawn from `shot` is not."""
    canvas = np.full((CROP * _SCALE, CROP * _SCALE, 3), shot.uniform(50, 220, 3), np.uint8)

    def oval(x: float, y: float, wide: float, high: float, colour: np.ndarray, *, tilt: float = 0,
             arc: tuple[int, int] = (0, 360), line: float = 0) -> None:  # fmt: skip
        centre, axes = (round(_SCALE * x), round(_SCALE * y)), (round(_SCALE * wide), round(_SCALE * high))
        thickness = round(_SCALE * line) if line else cv2.FILLED
        cv2.ellipse(canvas, centre, axes, tilt, *arc, np.clip(colour, 0, 255).tolist(), thickness)

    trait = person.uniform
    skin, hair, iris = (_blend(palette, person) for palette in (_SKINS, _HAIRS, _IRISES))
    lips = skin * (0.85, trait(0.35, 0.7), trait(0.4, 0.7))
    wide, high, hair_length, fringe = trait(32, 44), trait(43, 52), trait(28, 66), trait(10, 27)
    middle = 56 + shot.uniform(-4, 4)  # The features move as the head turns.

    oval(56, 126, 54, 22, shot.uniform(20, 235, 3))
    oval(56, hair_length + 2, wide + trait(2, 11), hair_length, hair)
    oval(56, 60, wide, high, skin)
    if trait() < 0.3:
        oval(56, 80, wide * 0.86, high - 19, 0.7 * hair + 0.3 * skin, arc=(0, 180))
    oval(56 + trait(-9, 9), 14, wide * 0.95, fringe, hair, tilt=trait(-14, 14))

    apart, eye_wide, eye_high = trait(14, 21), trait(5.5, 9), trait(3.2, 6) * shot.uniform(0.75, 1.1)
    brow_lift, brow_tilt, brow_line = trait(7, 12) + shot.uniform(-1, 1), trait(-16, 16), trait(1, 4)
    glasses, frame, gaze = trait() < 0.3, trait(0, 150, 3), shot.uniform(-2, 2)
    for side in (-1, 1):
        x = middle + side * apart
        oval(x, 52, eye_wide, eye_high, np.full(3, 245))
        oval(x + gaze, 52, 3.6, min(3.6, eye_high), iris)
        oval(x + gaze, 52, 1.4, 1.4, np.zeros(3))
        oval(x, 52 - brow_lift, eye_wide + 2, 2.5, 0.7 * hair, tilt=side * brow_tilt, arc=(190, 350), line=brow_line)
        if glasses:
            oval(x, 52, eye_wide + 4, 9, frame, line=1.5)
    oval(middle, trait(68, 73), trait(3.5, 9), trait(4, 8), 0.78 * skin)
    mouth_y, mouth_wide, opening = trait(87, 93), trait(9, 18), shot.uniform(0, 4)
    oval(middle, mouth_y, mouth_wide, trait(2, 5) + opening, lips)
    oval(middle, mouth_y, mouth_wide * 0.75, opening * 0.7, np.full(3, 235))
    return canvas


def _photograph(canvas: np.ndarray, shot: np.random.Generator) -> np.ndarray:
    """Imperfect alignment, uneven coloured light, blur and sensor noise."""
    centre = CROP * _SCALE / 2
    warp = cv2.getRotationMatrix2D((centre, centre), shot.uniform(-7, 7), shot.uniform(0.95, 1.05))
    warp[:, 2] = warp[:, 2] + shot.uniform(-4, 4, 2)
    moved = cv2.warpAffine(canvas, warp, canvas.shape[:2], borderMode=cv2.BORDER_REPLICATE)
    image = cv2.GaussianBlur(
        cv2.resize(moved, (CROP, CROP), interpolation=cv2.INTER_AREA), (5, 5), shot.uniform(0.3, 1.3)
    )
    light = (
        shot.uniform(0.7, 1.15)
        * shot.uniform(0.9, 1.1, 3)
        * (1 + np.linspace(-1, 1, CROP)[:, None] * shot.uniform(-0.3, 0.3))
    )
    return np.clip(image * light + shot.normal(0, 4, (CROP, CROP, 1)), 0, 255).astype(np.uint8)
