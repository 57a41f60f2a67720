from dataclasses import dataclass, replace

from facenoise.plugin import OneLoss
from facenoise.recipe import load_recipe


@dataclass(frozen=True, kw_only=True)
class Focal(OneLoss):
    gamma: float = 2.0

    def loss(self, net, batch):
        losses = net(batch.images).with_margin(batch.labels).cross_entropy(batch.labels)
        return {"loss": ((1 - (-losses).exp()) ** self.gamma * losses).mean()}


recipe = replace(load_recipe("ms1mv0_arcface"), method=Focal())
