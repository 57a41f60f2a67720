"""The loss by which a student learns a teacher's embeddings."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Imitation(nn.Module):
    """Feature distillation: `weight` times the mean of 1 − cos(student's embedding, teacher's embedding).

    The two networks have different spaces, and often different sizes. So the teacher's embeddings first pass through a
    fixed linear map, which `fit` chooses. It keeps their cosines as far as the student's size allows.

    Attributes:
        weight: The loss's weight beside the margin loss.
        mean: (teacher's size,) the mean of the teacher's embeddings, which is subtracted.
        projection: (teacher's size, student's size) the map, whose rows or columns are orthonormal.
    """

    def __init__(self, teacher_size: int, student_size: int, weight: float) -> None:
        super().__init__()
        self.weight = weight
        self.mean = nn.Buffer(torch.zeros(teacher_size))
        self.projection = nn.Buffer(torch.eye(teacher_size, student_size))

    @torch.no_grad()
    def fit(self, teacher: Tensor, student: Tensor | None) -> None:
        """Choose the map from a sample of the faces.

        Args:
            teacher: (n, teacher's size) the teacher's unit embeddings.
            student: (n, student's size) a pretrained student's unit embeddings of the same faces, or None. The map is
                then rotated to match them, so that the student need not unlearn its own space.
        """
        if student is None:
            # A new student ends in a batch norm, so its outputs have zero mean. The teacher's are centred to match.
            self.mean.copy_(teacher.mean(0))
        centred = (teacher - self.mean).double()
        _, axes = torch.linalg.eigh(centred.T @ centred)
        # A larger student keeps every principal axis, and its other dimensions are zero.
        projection = axes.flip(1) @ torch.eye(*self.projection.shape).to(axes)
        if student is not None:  # This is the solution of the orthogonal Procrustes problem.
            left, _, right = torch.linalg.svd((centred @ projection).T @ student.double())
            projection = projection @ left @ right
        self.projection.copy_(projection)

    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        """Return the unweighted loss of (B, size) embeddings. A zero row of `teacher`, for a bad image, adds none."""
        targets = (teacher - self.mean) @ self.projection
        return ((1 - F.cosine_similarity(student, targets)) * teacher.any(1)).mean()
