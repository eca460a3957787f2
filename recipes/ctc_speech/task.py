"""Training and scoring an acoustic model with CTC."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from harness.devices.transfers import send
from harness.numerics.ctc import ctc_loss
from harness.state import files
from harness.step.scoring import Scorer
from harness.step.transcriber import Search, Transcriber
from harness.tasks.recipe import Row, mean_of

from ..export import Deployable
from ..listing import evenly_spaced
from .beam import BeamSearch
from .features import Frontend, spectrogram_image
from .models import valid_frames
from .samples import PAD_FRAMES_TO, VIEWS, SpeechSamples, padded_length
from .text import EDITS, ScoringConfig, TextConfig
from .transcription import transcribe
from .vocabulary import BLANK, Subwords, Vocabulary

COLLAPSED_BLANK_SHARE = 0.98
SHOWN_CLIPS = 4
SHOWN_SECONDS = 20
TUNED_CLIPS = 500


@dataclass
class SpeechTask(Transcriber):
    model: Any
    frontend: Frontend
    vocabulary: Vocabulary
    text: TextConfig
    scoring: ScoringConfig
    backend: str
    consistency: float
    beam_search: BeamSearch | None = None

    def outputs(self) -> list[str]:
        return self.vocabulary.tokens

    def to_device(self, batch: dict[str, Any], device: torch.device) -> dict[str, Any]:
        # Lengths and labels are checked on the host, so they stay there.
        return batch | super().to_device({key: batch[key] for key in VIEWS if key in batch}, device)

    def prepare(self, samples: SpeechSamples) -> None:
        samples.set_input_spec(self.frontend, self.model.output_lengths)

    def screen(self, samples: SpeechSamples) -> dict[int, str]:
        return samples.screen()

    def loss(self, batch: dict[str, Any]) -> Tensor:
        """With two views it is CR-CTC (Yao and others, 2024): each learns from the other too."""
        if "second_view" not in batch:
            return self._losses(batch, *self._forward(batch))
        both = {key: batch[key].repeat(2) for key in ("lengths", "labels", "label_lengths")}
        both["features"] = torch.cat([batch[key] for key in VIEWS])
        logits, lengths = self._forward(both)
        own = logits.float().log_softmax(-1)
        other = own.detach().roll(len(own) // 2, 0)
        gaps = F.kl_div(own, other, reduction="none", log_target=True).sum(-1)
        gaps = gaps.where(valid_frames(lengths, own.shape[1], own.device), 0).sum(1)
        gaps = gaps / send(both["label_lengths"].clamp(min=1), own.device)
        return (self._losses(both, logits, lengths) + self.consistency * gaps).view(2, -1).mean(0)

    def score(self, batch: dict[str, Any], size: int) -> list[Row]:
        logits, lengths = self._forward_as_if_alone(batch)
        losses = self._losses(batch, logits, lengths).tolist()
        hypotheses = map(self.vocabulary.decode, self._paths(logits, lengths))
        return [
            {"prediction": hypothesis, **self.scoring.errors(text, hypothesis), "written": text}
            # An infeasible clip has no loss. It is counted, and its errors count too.
            | ({"infeasible": 1} if loss == math.inf else {"loss": loss})
            for text, hypothesis, loss in zip(batch["texts"], hypotheses, losses, strict=True)
        ]

    def score_unusable(self, samples: SpeechSamples, index: int) -> Row:
        written = samples.rows[index].written
        written = (
            written if self.scoring.normalise(written) else "unknown"
        )  # A stand-in word makes an unusable clip count as an error.
        return self.scoring.errors(written, "") | {"written": written}

    def metrics(self, rows: list[Row]) -> dict[str, float]:
        def total(key: str) -> int:
            return sum(row.get(key, 0) for row in rows)

        words = max(1, total("words"))
        metrics = {
            "wer": sum(map(total, EDITS.values())) / words,
            "cer": total("character_errors") / max(1, total("characters")),
            "loss": mean_of(rows, "loss"),
            **{f"wer/{edit}": total(edit) / words for edit in EDITS.values()},
            "wer/raw": total("raw_word_errors") / max(1, total("raw_words")),
            "cer/raw": total("raw_character_errors") / max(1, total("raw_characters")),
        }
        return metrics | ({"infeasible": total("infeasible")} if total("infeasible") else {})

    def rules(self) -> dict[str, Any]:
        return asdict(self.scoring)

    def write_analysis(self, folder: Path, rows: list[Row]) -> list[str]:
        """The scored text in NIST's format, where an id is a speaker and a number."""
        speakers = (re.sub(r"[\W_]", "", row.get("group", "")) or "all" for row in rows)
        ids = [f"({speaker}_{number})" for number, speaker in enumerate(speakers, 1)]
        for name, key in ("ref.trn", "written"), ("hyp.trn", "prediction"):
            texts = (self.scoring.normalise(row.get(key, "")) for row in rows)
            lines = (f"{text} {id_}\n" for text, id_ in zip(texts, ids, strict=True))
            files.write_text(folder / name, "".join(lines))
        return []

    def predict(self, batch: dict[str, Any], size: int) -> list[Row]:
        logits, lengths = self._forward_as_if_alone(batch)
        each = zip(logits.float().log_softmax(-1).cpu(), self._paths(logits, lengths), strict=True)
        return [
            {"prediction": self.vocabulary.decode(path), "log_probs": p[: len(path)], "path": path}
            for p, path in each
        ]

    def transcribe(
        self, samples: SpeechSamples, scorer: Scorer, with_log_probs: bool
    ) -> Iterator[Row]:
        lengths = torch.tensor([1000, 2000]) * self.frontend.sample_rate
        frames = self.model.output_lengths(self.frontend.num_frames(lengths))
        return transcribe(samples, scorer, 1000 / int(frames.diff()), with_log_probs)

    def decode_with(self, search: Search) -> None:
        self.beam_search = BeamSearch(search, self.vocabulary, self.text.normalise)

    def tune(self, samples: SpeechSamples, scorer: Scorer) -> Search:
        search, chosen = self.beam_search, evenly_spaced(len(samples), TUNED_CLIPS)
        assert search is not None
        rows = zip(chosen, scorer.rows(samples, chosen, self.predict), strict=True)
        clips = [(samples.label(i), row["log_probs"]) for i, row in rows if "problem" not in row]
        return search.tune(clips)

    def signs_of_collapse(self, batch: dict[str, Any]) -> list[str]:
        logits, lengths = self._forward(batch)
        best = logits.argmax(-1)[valid_frames(lengths, logits.shape[1], logits.device)]
        share = float((best == BLANK).float().mean())
        return [f"{share:.1%} of frames are CTC blanks"] if share > COLLAPSED_BLANK_SHARE else []

    def show(self, board: Any, tick: int, samples: SpeechSamples, rows: list[Row]) -> None:
        rate = self.frontend.sample_rate
        for number, index in enumerate(evenly_spaced(len(rows), SHOWN_CLIPS), 1):
            with suppress(ValueError, OSError):  # The summary names unusable clips.
                waveform = samples.waveform(index)[: SHOWN_SECONDS * rate]
                tag = f"examples/{number}"
                lines = samples.id(index), samples.label(index), rows[index].get("prediction", "")
                text = "    clip   {}\n    said   {}\n    heard  {}".format(*lines)
                board.add_text(tag, text, tick)
                board.add_image(f"{tag}/spectrogram", spectrogram_image(waveform, rate), tick)
                board.add_audio(f"{tag}/audio", waveform.clamp(-1, 1), tick, rate)

    def export(self, folder: Path) -> None:
        self._write_subwords(folder)
        if hasattr(self.model, "export"):
            return self.model.export(folder)
        self._deployable().write_program(folder)

    def export_onnx(self, folder: Path) -> None:
        self._write_subwords(folder)
        self._deployable().write_onnx(folder)

    def _write_subwords(self, folder: Path) -> None:
        if isinstance(self.vocabulary, Subwords):
            (folder / "subwords.model").write_bytes(self.vocabulary.model_file)

    def _deployable(self) -> Deployable:
        rate = self.frontend.sample_rate
        about = {"input": "mono waveform [samples]", "sample_rate": rate, "blank": BLANK}
        about |= {"output": "log-probabilities [frames, outputs]", "outputs": self.outputs()}
        examples = [torch.randn(count) for count in (2 * rate, 3 * rate + 77, rate // 40)]
        examples.append(torch.zeros(rate))
        return Deployable(_Recogniser(self.frontend, self.model), "waveform", examples, about)

    def _forward(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        logits = self.model(batch["features"], batch["lengths"])
        return logits, self.model.output_lengths(batch["lengths"])

    def _forward_as_if_alone(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Run each clip with the padding that it would have alone, so its batch cannot affect it.

        Padding changes the output of wav2vec2's group norm and of the Conformer's convolutions, and
        may change that of a user's own model.
        """
        features, lengths = batch["features"], batch["lengths"]
        groups: dict[int, list[int]] = {}
        for row, length in enumerate(lengths.tolist()):
            groups.setdefault(padded_length(length), []).append(row)
        logits: dict[int, Tensor] = {}
        for frames, rows in groups.items():
            own = torch.stack([features[row, :frames] for row in rows])
            logits.update(zip(rows, self.model(own, lengths[rows]), strict=True))
        in_order = [logits[row] for row in range(len(lengths))]
        return pad_sequence(in_order, batch_first=True), self.model.output_lengths(lengths)

    def _paths(self, logits: Tensor, lengths: Tensor) -> list[list[int]]:
        """The label at each frame of each clip's best hypothesis."""
        greedy = zip(logits.argmax(-1).tolist(), lengths.tolist(), strict=True)
        paths = [best[:n] for best, n in greedy]
        if self.beam_search:
            for row, padded in enumerate(logits.float().log_softmax(-1).cpu()):
                log_probs = padded[: len(paths[row])]
                if not log_probs.isnan().any():
                    paths[row] = self.beam_search(log_probs)
        return paths

    def _losses(self, batch: dict[str, Any], logits: Tensor, lengths: Tensor) -> Tensor:
        """Each clip's loss per token, so that long clips do not outweigh short ones."""
        labels, counts = batch["labels"], batch["label_lengths"]
        logits = logits.transpose(0, 1)
        losses = ctc_loss(logits, labels, lengths, counts, BLANK, "none", backend=self.backend)
        return losses / send(counts.clamp(min=1), losses.device)


class _Recogniser(nn.Module):
    def __init__(self, frontend: Frontend, model: Any) -> None:
        super().__init__()
        self.frontend = frontend
        self.model = model

    def forward(self, waveform: Tensor) -> Tensor:
        features = self.frontend(waveform)
        lengths = torch.full((1,), features.shape[0])
        # Pad as in a batch. Otherwise a very short clip could give a dimension of size one, which
        # torch.export treats as a special case and would refuse.
        padded = F.pad(features, (0, 0, 0, PAD_FRAMES_TO))
        logits = self.model(padded[None], lengths)[0]
        is_real = torch.arange(logits.shape[0]) < self.model.output_lengths(lengths)
        return logits[is_real].log_softmax(-1)
