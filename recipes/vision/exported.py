"""An exported classifier as a model, so that it is scored as its run is."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .config import InputSpec

NEARLY_CERTAIN = -1e-7  # A log-probability. At 0, the logit would be infinite.


class ExportedClassifier(nn.Module):
    """The program normalises and mirrors its images itself."""

    def __init__(self, program: Callable[[Tensor], Tensor], about: dict[str, Any]) -> None:
        super().__init__()
        # `partial` keeps the program from becoming a submodule. An exported module refuses
        # `eval()`.
        self._run = partial(program)
        own = {key: about[key] for key in ("size", "crop", "interpolation", "fit") if key in about}
        self.input_spec = InputSpec(mean=(0.0,) * 3, std=(1.0,) * 3, **own)
        # The outputs that share a softmax come first, and add up to 1 for any image.
        shades = torch.linspace(0, 1, 3)[:, None, None, None]
        images = shades.expand(-1, 3, self.input_spec.size, self.input_spec.size).contiguous()
        is_whole = ((program(images).exp().cumsum(1) - 1).abs() < 1e-4).all(0)
        self.exclusive = max((is_whole.nonzero()[:, 0] + 1).tolist(), default=0)

    def forward(self, images: Tensor) -> Tensor:
        log_probs = self._run(images.contiguous())
        alone = log_probs[:, self.exclusive :].clamp(max=NEARLY_CERTAIN)
        return torch.cat([log_probs[:, : self.exclusive], alone - (-alone.expm1()).log()], 1)
