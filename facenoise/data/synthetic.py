"""Draws cartoon faces with distinct identities, for the demo and the tests. No face is a real person's.

Values from the generator `person` are the same in every picture of a person. Values from the generator `shot` differ in
each picture. Lengths are in the pixels of a 112×112 crop. The numbers only have to give a plausible face, but changing
a number, or the order of the random draws, changes every seeded picture.
"""

import cv2
import numpy as np
from numpy.random import Generator

from facenoise.data.dataset import Dataset
from facenoise.data.images import CROP, TEXT, MemoryImages, encode_jpeg
from facenoise.seeding import generator

_SCALE = 2  # Faces are drawn this many times larger and then shrunk, which smooths the edges.
_CENTRE = CROP // 2
_EYE_LINE = 52  # The eyes are at this height in an aligned crop.
_SKINS = np.array([(255, 224, 196), (228, 178, 140), (176, 122, 84), (98, 64, 44)])
_HAIRS = np.array([(22, 18, 16), (92, 56, 30), (168, 72, 32), (222, 188, 110), (190, 190, 195)])
_IRISES = np.array([(60, 36, 20), (120, 100, 40), (60, 130, 90), (70, 130, 210)])


def synthetic_faces(people: int, each: int, seed: int, group: str = "person") -> Dataset:
    """Return a data set of 112×112 JPEG faces, in order of person.

    Args:
        people: The number of classes.
        each: The number of pictures of each person.
        seed: The seed that determines every picture.
        group: The prefix of the class names. Groups with different prefixes have no person in common.
    """
    encoded = []
    for label in range(people):
        for picture in range(each):
            person = generator(seed, group, label)
            shot = generator(seed, group, label, picture)
            drawing = _draw(person, shot)
            encoded.append(encode_jpeg(_photograph(drawing, shot), quality=90))
    classes = np.array([f"{group}_{label:04d}" for label in range(people)], TEXT)
    names = [f"{name}/{picture:02d}.jpg" for name in classes for picture in range(each)]
    labels = np.repeat(np.arange(people, dtype=np.int32), each)
    return Dataset(MemoryImages(encoded, names), labels, classes)


class _Canvas:
    def __init__(self, background: np.ndarray) -> None:
        self.pixels = np.full((CROP * _SCALE, CROP * _SCALE, 3), background, np.uint8)

    def oval(
        self,
        x: float,
        y: float,
        wide: float,
        high: float,
        colour: np.ndarray,
        *,
        tilt: float = 0,
        arc: tuple[int, int] = (0, 360),
        line: float = 0,
    ) -> None:
        """Draw an ellipse with the half-axes `wide` and `high`. It is filled unless `line` sets a line width."""
        centre = (round(_SCALE * x), round(_SCALE * y))
        axes = (round(_SCALE * wide), round(_SCALE * high))
        thickness = round(_SCALE * line) if line else cv2.FILLED
        cv2.ellipse(self.pixels, centre, axes, tilt, *arc, np.clip(colour, 0, 255).tolist(), thickness)


def _blend(palette: np.ndarray, rng: Generator) -> np.ndarray:
    """Return a random colour between two neighbours in `palette`, with a little noise."""
    place = rng.uniform(0, len(palette) - 1)
    low = palette[int(place)]
    high = palette[int(place) + 1]
    return low + (place % 1) * (high - low) + rng.normal(0, 7, 3)


def _draw(person: Generator, shot: Generator) -> np.ndarray:
    canvas = _Canvas(background=shot.uniform(50, 220, 3))
    skin = _blend(_SKINS, person)
    hair = _blend(_HAIRS, person)
    iris = _blend(_IRISES, person)
    lips = skin * (0.85, person.uniform(0.35, 0.7), person.uniform(0.4, 0.7))
    middle = _CENTRE + shot.uniform(-4, 4)  # The features move as the head turns.

    clothes = shot.uniform(20, 235, 3)
    canvas.oval(_CENTRE, 126, 54, 22, clothes)
    _draw_head(canvas, person, skin, hair)
    _draw_eyes(canvas, person, shot, middle, iris, hair)
    _draw_nose_and_mouth(canvas, person, shot, middle, skin, lips)
    return canvas.pixels


def _draw_head(canvas: _Canvas, person: Generator, skin: np.ndarray, hair: np.ndarray) -> None:
    wide = person.uniform(32, 44)
    high = person.uniform(43, 52)
    hair_length = person.uniform(28, 66)
    fringe = person.uniform(10, 27)
    hair_wide = wide + person.uniform(2, 11)
    has_beard = person.uniform() < 0.3
    fringe_x = _CENTRE + person.uniform(-9, 9)
    fringe_tilt = person.uniform(-14, 14)

    canvas.oval(_CENTRE, hair_length + 2, hair_wide, hair_length, hair)
    canvas.oval(_CENTRE, 60, wide, high, skin)
    if has_beard:
        canvas.oval(_CENTRE, 80, wide * 0.86, high - 19, 0.7 * hair + 0.3 * skin, arc=(0, 180))
    canvas.oval(fringe_x, 14, wide * 0.95, fringe, hair, tilt=fringe_tilt)


def _draw_eyes(
    canvas: _Canvas, person: Generator, shot: Generator, middle: float, iris: np.ndarray, hair: np.ndarray
) -> None:
    apart = person.uniform(14, 21)
    wide = person.uniform(5.5, 9)
    high = person.uniform(3.2, 6) * shot.uniform(0.75, 1.1)
    brow_y = _EYE_LINE - (person.uniform(7, 12) + shot.uniform(-1, 1))
    brow_tilt = person.uniform(-16, 16)
    brow_line = person.uniform(1, 4)
    has_glasses = person.uniform() < 0.3
    frame = person.uniform(0, 150, 3)
    gaze = shot.uniform(-2, 2)

    for side in (-1, 1):
        x = middle + side * apart
        canvas.oval(x, _EYE_LINE, wide, high, np.full(3, 245))
        canvas.oval(x + gaze, _EYE_LINE, 3.6, min(3.6, high), iris)
        canvas.oval(x + gaze, _EYE_LINE, 1.4, 1.4, np.zeros(3))
        canvas.oval(x, brow_y, wide + 2, 2.5, 0.7 * hair, tilt=side * brow_tilt, arc=(190, 350), line=brow_line)
        if has_glasses:
            canvas.oval(x, _EYE_LINE, wide + 4, 9, frame, line=1.5)


def _draw_nose_and_mouth(
    canvas: _Canvas, person: Generator, shot: Generator, middle: float, skin: np.ndarray, lips: np.ndarray
) -> None:
    nose_y = person.uniform(68, 73)
    nose_wide = person.uniform(3.5, 9)
    nose_high = person.uniform(4, 8)
    mouth_y = person.uniform(87, 93)
    mouth_wide = person.uniform(9, 18)
    lips_high = person.uniform(2, 5)
    opening = shot.uniform(0, 4)

    canvas.oval(middle, nose_y, nose_wide, nose_high, 0.78 * skin)
    canvas.oval(middle, mouth_y, mouth_wide, lips_high + opening, lips)
    canvas.oval(middle, mouth_y, mouth_wide * 0.75, opening * 0.7, np.full(3, 235))


def _photograph(drawing: np.ndarray, shot: Generator) -> np.ndarray:
    """Return the drawing with imperfect alignment, blur, uneven coloured light and sensor noise."""
    centre = CROP * _SCALE / 2
    degrees = shot.uniform(-7, 7)
    zoom = shot.uniform(0.95, 1.05)
    warp = cv2.getRotationMatrix2D((centre, centre), degrees, zoom)
    warp[:, 2] = warp[:, 2] + shot.uniform(-4, 4, 2)
    moved = cv2.warpAffine(drawing, warp, drawing.shape[:2], borderMode=cv2.BORDER_REPLICATE)

    shrunk = cv2.resize(moved, (CROP, CROP), interpolation=cv2.INTER_AREA)
    blurred = cv2.GaussianBlur(shrunk, (5, 5), shot.uniform(0.3, 1.3))

    brightness = shot.uniform(0.7, 1.15)
    tint = shot.uniform(0.9, 1.1, 3)
    side_light = 1 + np.linspace(-1, 1, CROP)[:, None] * shot.uniform(-0.3, 0.3)
    light = brightness * tint * side_light
    grain = shot.normal(0, 4, (CROP, CROP, 1))
    return np.clip(blurred * light + grain, 0, 255).astype(np.uint8)
