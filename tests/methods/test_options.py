"""The ranges of options, and the former names of a method's state."""

from dataclasses import dataclass

import pytest
import torch
from toy import build

from facenoise import UserError, load_recipe
from facenoise import methods as m
from facenoise.plugin import Count, NonNegative, OneLoss, Share, plain_loss
from facenoise.recipe import Head


@dataclass(frozen=True, kw_only=True)
class Annotated(OneLoss):
    share: Share | None = 0.5
    count: "Count" = 1
    weight: NonNegative[float] = 0.0
    offset: float = -1.0

    def loss(self, net, batch):
        return plain_loss(net, batch)


@pytest.mark.parametrize(
    ("options", "field", "value", "rule"),
    [
        (Annotated, "share", 1.1, "must be from 0 to 1"),
        (Annotated, "share", float("nan"), "must be from 0 to 1"),
        (Annotated, "count", 0, "must be at least 1"),
        (Annotated, "weight", -0.1, "cannot be negative"),
        (Annotated, "warmup", -1, "must be from 0 to 1"),
        (m.Triage, "interval", 0, "must be at least 1"),
        (m.JoCoR, "forget_rate", 2, "must be from 0 to 1"),
        (m.TRevision, "revise_lr", -1, "cannot be negative"),
        (m.EvidentialMix, "temperature", 0, "must be above 0"),
    ],
)
def test_a_value_out_of_range_is_refused_by_name(options, field, value, rule):
    with pytest.raises(UserError) as refusal:
        options(**{field: value})
    assert str(refusal.value) == f"method.{field} {rule}."


def test_the_ends_of_a_range_and_none_pass_and_a_plain_field_has_no_range():
    options = Annotated(share=None, warmup=1, count=1, weight=0, offset=-5)
    assert (options.share, options.warmup, options.offset) == (None, 1, -5)


def test_a_subclass_that_changes_a_default_keeps_the_range():
    @dataclass(frozen=True, kw_only=True)
    class Forgetful(m.Triage):
        memory: float = 0.1

    with pytest.raises(UserError, match="memory"):
        Forgetful(memory=2)


def test_an_annotation_that_only_a_type_checker_can_resolve_is_no_error():
    @dataclass(frozen=True, kw_only=True)
    class Lazy(m.CE):
        table: "NotImported | None" = None  # noqa: F821

    assert Lazy().table is None


def test_set_parses_an_annotated_field_as_its_plain_type():
    assert load_recipe("cifar10_nlnl", ["method.negatives=none"]).method.negatives is None
    assert type(load_recipe("cifar10_rog", ["method.refits=3"]).method.refits) is int
    with pytest.raises(UserError, match="a whole number"):
        load_recipe("ms1mv0_triage", ["method.interval=1.5"])


@pytest.mark.parametrize(
    ("options", "released_names"),
    [
        (m.Triage(), {"probabilities": "kinds", "nearest_other": "rivals"}),
        (m.ExtendedT(), {"probabilities": "kinds", "inverse_temperature": "sharpness"}),
        (m.EvidentialMix(), {"probabilities": "kinds", "net_s.head.centres": "judge.head.centres"}),
    ],
)
def test_state_loads_under_its_released_names(options, released_names):
    method = build(options, torch.arange(6), 6, Head())
    changed = {name: method.state_dict()[name] + 1 for name in released_names}
    wanted = method.state_dict() | changed
    method.load_state_dict({released_names.get(name, name): tensor for name, tensor in wanted.items()})
    torch.testing.assert_close({name: method.state_dict()[name] for name in changed}, changed)
