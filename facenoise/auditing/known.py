"""What an audit may know beyond embeddings and labels, such as a user's earlier decisions."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from facenoise.alignment.photo_faces import Box
from facenoise.auditing.memorising import OwnTraining
from facenoise.data.images import Images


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


@dataclass(frozen=True)
class Extras:
    """What may be known about N images, beyond their embeddings and labels.

    Attributes:
        without_face: (n, d) the embeddings of pictures that contain no face.
        training: How the model was trained on these images, if it was.
        crops: The crops that were embedded. Their pixels confirm near-duplicates.
        faces_tried: (N,) the number of faces in each photo from which the embedded face was chosen.
        is_owner: (N,) `Known.is_owner`.
    """

    without_face: Tensor | None = None
    training: OwnTraining | None = None
    crops: Images | None = None
    faces_tried: np.ndarray | None = None
    is_owner: np.ndarray | None = None
