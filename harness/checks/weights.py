"""Cheap facts about weights: whether they have moved, and whether they were ever trained."""

import math

from torch import Tensor, nn

SAMPLED_VALUES = 1024  # Of each tensor.
UNIFORM_LAYERS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d


def sample(tensor: Tensor) -> Tensor:
    """A copy of evenly spaced values. An odd stride does not keep to one column."""
    return tensor.detach().flatten()[:: tensor.numel() // SAMPLED_VALUES | 1].float().clone()


def is_untrained(layer: nn.Module) -> bool | None:
    """Whether the layer's own weights still look freshly initialised. None if that is unclear.

    This tells a layer that was forgotten from one that was left out on purpose, since people freeze
    trained layers. A forgotten pretrained layer therefore gets only a note.
    """
    own = dict(layer.named_parameters(recurse=False))
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and "weight" in own:
        values = sample(layer.weight)  # torch draws them from a standard normal distribution.
        return (abs(values.std().item() - 1) < 4 / math.sqrt(len(values))) or None
    bound = 0.0  # torch draws these uniformly, and training soon takes some beyond the bound.
    if isinstance(layer, UNIFORM_LAYERS) and "weight" in own and layer.weight.numel():
        bound = layer.weight[0].numel() ** -0.5
    elif isinstance(layer, nn.RNNBase | nn.RNNCellBase):
        bound = layer.hidden_size**-0.5
    if bound and all(sample(p).abs().max().item() <= 1.01 * bound for p in own.values()):
        return True
    vectors = [
        sample(param)
        for name, param in own.items()
        if param.ndim == 1 and len(param) > 1 and ("bias" in name or name == "weight")
    ]
    return all(bool((each == each[0]).all()) for each in vectors) if vectors else None
