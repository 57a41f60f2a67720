import torch
from hypothesis import given
from hypothesis import strategies as st

from facenoise.methods.mixtures import scale_by_class


@given(st.integers(0, 99), st.integers(1, 40))
def test_scaling_by_class_is_the_share_of_classmates_with_a_lower_loss(seed, count):
    torch.manual_seed(seed)
    losses, labels = torch.randperm(count).float(), torch.randint(6, (count,))
    classmates = [losses[labels == label] for label in labels]
    slow = [(mates < loss).sum() / max(len(mates) - 1, 1) for loss, mates in zip(losses, classmates, strict=True)]
    torch.testing.assert_close(scale_by_class(losses, labels), torch.stack(slow))
