"""An exported recogniser as a model, so that it is scored as its run is."""

import bisect
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from harness.errors import BadSample

from .features import Waveform

PROBED_S = 12  # At the usual rates, every usual hop divides this many samples.


class ExportedRecogniser(nn.Module):
    """Wraps an exported program, which has no `output_lengths` of its own.

    The output grows by one frame for each hop of input. Running a few silent clips gives the hop,
    and the input length at which a new frame appears.
    """

    def __init__(self, program: Callable[[Tensor], Tensor], sample_rate: int) -> None:
        super().__init__()
        self.sample_rate = sample_rate
        # `partial` keeps the program from becoming a submodule. An exported module refuses
        # `eval()`.
        self._run = partial(program)

        def frames(samples: int) -> int:
            return len(program(torch.zeros(samples)))

        self._frames = frames(sample_rate)
        added = frames((1 + PROBED_S) * sample_rate) - self._frames
        self._hop = round(PROBED_S * sample_rate / added)
        lengths = range(sample_rate - self._hop, sample_rate + 1)
        self._samples = lengths[bisect.bisect_left(lengths, self._frames, key=frames)]

    def frontend(self) -> Waveform:
        return Waveform(self.sample_rate, standardise=False)

    def output_lengths(self, lengths: Tensor) -> Tensor:
        return self._frames + (lengths - self._samples) // self._hop

    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        each = [self._run(clip[:n, 0]) for clip, n in zip(features, lengths.tolist(), strict=True)]
        if list(map(len, each)) != self.output_lengths(lengths).tolist():
            raise BadSample("the export's frames come at no steady rate. Give its run instead")
        return pad_sequence(each, batch_first=True)
