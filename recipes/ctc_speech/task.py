"""Training and scoring an acoustic model with CTC."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.devices.transfers import send
from harness.numerics.ctc import ctc_loss
from harness.recipe import Row, Task, mean_of

from ..export import export_program
from .features import Frontend, spectrogram_image
from .models import valid_frames
from .samples import SpeechSamples
from .text import BLANK, EDITS, Vocabulary, count_errors

COLLAPSED_BLANK_SHARE = 0.98
SHOWN_CLIPS = 4
SHOWN_SECONDS = 20


@dataclass
class SpeechTask(Task):
    model: Any
    frontend: Frontend
    vocabulary: Vocabulary
    backend: str

    def outputs(self) -> list[str]:
        return ["", *self.vocabulary.characters]

    def to_device(self, batch: dict[str, Any], device: torch.device) -> dict[str, Any]:
        # Lengths and labels are checked on the host, so they stay there.
        return batch | {"features": super().to_device(batch["features"], device)}

    def prepare(self, samples: SpeechSamples) -> None:
        samples.set_input_spec(self.frontend, self.model.output_lengths)

    def screen(self, samples: SpeechSamples) -> dict[int, str]:
        return samples.screen()

    def loss(self, batch: dict[str, Any]) -> Tensor:
        return self._losses(batch, *self._forward(batch))

    def score(self, batch: dict[str, Any], size: int) -> list[Row]:
        logits, lengths = self._forward(batch)
        losses = self._losses(batch, logits, lengths).tolist()
        hypotheses = self._decode(logits, lengths)
        return [
            {"prediction": hypothesis, **count_errors(text, hypothesis)}
            # An infeasible clip has no loss. It is counted, and its errors count too.
            | ({"infeasible": 1} if loss == math.inf else {"loss": loss})
            for text, hypothesis, loss in zip(batch["texts"], hypotheses, losses, strict=True)
        ]

    def score_unusable(self, samples: SpeechSamples, index: int) -> Row:
        return count_errors(samples.label(index) or "?", "")

    def metrics(self, rows: list[Row]) -> dict[str, float]:
        def total(key: str) -> int:
            return sum(row.get(key, 0) for row in rows)

        words = max(1, total("words"))
        metrics = {
            "wer": sum(map(total, EDITS.values())) / words,
            "cer": total("character_errors") / max(1, total("characters")),
            "loss": mean_of(rows, "loss"),
            **{f"wer/{edit}": total(edit) / words for edit in EDITS.values()},
        }
        return metrics | ({"infeasible": total("infeasible")} if total("infeasible") else {})

    def predict(self, batch: dict[str, Any], size: int) -> list[Row]:
        logits, lengths = self._forward(batch)
        columns = self._decode(logits, lengths), logits.float().log_softmax(-1).cpu(), lengths
        return [{"prediction": g, "log_probs": p[:n]} for g, p, n in zip(*columns, strict=True)]

    def signs_of_collapse(self, batch: dict[str, Any]) -> list[str]:
        logits, lengths = self._forward(batch)
        best = logits.argmax(-1)[valid_frames(lengths, logits.shape[1], logits.device)]
        share = float((best == BLANK).float().mean())
        return [f"{share:.1%} of frames are CTC blanks"] if share > COLLAPSED_BLANK_SHARE else []

    def show(self, board: Any, tick: int, samples: SpeechSamples, rows: list[Row]) -> None:
        rate = self.frontend.sample_rate
        for number, index in enumerate(range(0, len(rows), -(-len(rows) // SHOWN_CLIPS)), 1):
            with suppress(ValueError, OSError):  # The summary names unusable clips.
                waveform = samples.waveform(index)[: SHOWN_SECONDS * rate]
                tag = f"examples/{number}"
                lines = samples.id(index), samples.label(index), rows[index].get("prediction", "")
                text = "    clip   {}\n    said   {}\n    heard  {}".format(*lines)
                board.add_text(tag, text, tick)
                board.add_image(f"{tag}/spectrogram", spectrogram_image(waveform, rate), tick)
                board.add_audio(f"{tag}/audio", waveform.clamp(-1, 1), tick, rate)

    def export(self, folder: Path) -> None:
        if hasattr(self.model, "export"):
            return self.model.export(folder)
        rate = self.frontend.sample_rate
        about = {"input": "mono waveform [samples]", "sample_rate": rate, "blank": BLANK}
        about |= {"output": "log-probabilities [frames, outputs]", "outputs": self.outputs()}
        examples = torch.randn(2 * rate), torch.randn(3 * rate + 77)
        export_program(_Recogniser(self.frontend, self.model), examples, folder, about)

    def _forward(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        logits = self.model(batch["features"], batch["lengths"])
        return logits, self.model.output_lengths(batch["lengths"])

    def _decode(self, logits: Tensor, lengths: Tensor) -> list[str]:
        pairs = zip(logits.argmax(-1).tolist(), lengths.tolist(), strict=True)
        return [self.vocabulary.decode(best[:n]) for best, n in pairs]

    def _losses(self, batch: dict[str, Any], logits: Tensor, lengths: Tensor) -> Tensor:
        """Each clip's loss per character, so that long clips do not outweigh short ones."""
        labels, counts = batch["labels"], batch["label_lengths"]
        logits = logits.transpose(0, 1)
        losses = ctc_loss(logits, labels, lengths, counts, BLANK, "none", backend=self.backend)
        return losses / send(counts.clamp(min=1), losses.device)


class _Recogniser(nn.Module):
    def __init__(self, frontend: Frontend, model: nn.Module) -> None:
        super().__init__()
        self.frontend = frontend
        self.model = model

    def forward(self, waveform: Tensor) -> Tensor:
        features = self.frontend(waveform)
        return self.model(features[None], torch.full((1,), features.shape[0]))[0].log_softmax(-1)
