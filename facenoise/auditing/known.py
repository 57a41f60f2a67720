"""What a user has already decided about some images, as evidence for an audit."""

from dataclasses import dataclass, field

import numpy as np

from facenoise.alignment.photo_faces import Box


@dataclass(frozen=True)
class Known:
    """Evidence on who owns each folder, and on which face stands for a photo. It does not overrule single verdicts.

    Attributes:
        is_owner: (N,) int8. It is 1 if the image is known to show its folder's person, −1 if it is known to show
            somebody else, and 0 otherwise.
        face_boxes: The box of the face that the user chose, by the image's id.
    """

    is_owner: np.ndarray
    face_boxes: dict[int, Box] = field(default_factory=dict)
