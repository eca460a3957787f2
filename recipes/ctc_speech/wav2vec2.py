"""Pretrained wav2vec2-style models from `transformers`: also HuBERT, WavLM and data2vec."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from harness.errors import InputError, describe, import_extra

from .features import Waveform
from .models import valid_frames


class Wav2Vec2(nn.Module):
    """A new CTC head for `characters`, with the pretrained rows of those that the model knew.

    With None for those, it has the outputs that it was published with.
    """

    def __init__(
        self,
        characters: Sequence[str] | None,
        *,
        name: str,
        gradient_checkpointing: bool = False,
        **config: object,
    ) -> None:
        super().__init__()
        transformers = import_extra("transformers", "transformers")
        transformers.logging.disable_progress_bar()
        try:
            self.extractor = transformers.AutoFeatureExtractor.from_pretrained(
                name, trust_remote_code=False
            )
            self.net = transformers.AutoModelForCTC.from_pretrained(
                name, dtype=torch.float32, trust_remote_code=False, **config
            )
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"Cannot load model.name={name} ({describe(error)}). Give a hub name or a folder."
            ) from None
        if self.net.main_input_name != "input_values":
            raise InputError(f"model.name={name} does not take waveforms. Choose one that does.")
        try:
            tokenizer = transformers.Wav2Vec2CTCTokenizer.from_pretrained(name)
            known = tokenizer.get_vocab()
            known |= {"": tokenizer.pad_token_id, " ": tokenizer.word_delimiter_token_id}
        except (OSError, TypeError, ValueError):  # It was never trained for CTC.
            known = {}
        self.characters = list(characters or self._own_characters(known, name))
        self._replace_head(known)
        if gradient_checkpointing:
            self.net.gradient_checkpointing_enable({"use_reentrant": False})
        # Otherwise backward runs down to the waveform, even through frozen layers.
        self.net.base_model.feature_extractor._requires_grad = False
        self.train()

    def _own_characters(self, known: dict[str, int], name: str) -> list[str]:
        """A model that knows only capitals writes small letters, as it does once fine-tuned."""
        if not known:
            raise InputError(f"{name} has no alphabet. Fine-tune it first, with model=wav2vec2.")
        by_row = {row: token for token, row in known.items()}
        tokens = [
            token for row in range(self.net.lm_head.out_features) if (token := by_row.get(row))
        ]
        has_small_ones = any(token.islower() for token in tokens if len(token) == 1)
        return [t.lower() if len(t) == 1 and not has_small_ones else t for t in tokens]

    @torch.no_grad()
    def _replace_head(self, known: dict[str, int]) -> None:
        old = self.net.lm_head
        self.net.lm_head = new = nn.Linear(old.in_features, len(self.characters) + 1)
        for row, character in enumerate(["", *self.characters]):
            forms = character, character.upper(), character.lower()
            source = next((known[form] for form in forms if form in known), None)
            if source is not None and source < old.out_features:
                new.weight[row], new.bias[row] = old.weight[source], old.bias[source]
        self.net.config.update({"vocab_size": new.out_features, "pad_token_id": 0})

    def frontend(self) -> Waveform:
        return Waveform(self.extractor.sampling_rate, self.extractor.do_normalize)

    def output_lengths(self, lengths: Tensor) -> Tensor:
        return self.net._get_feat_extract_output_lengths(lengths)

    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        config, mask = self.net.config, None
        if self.extractor.return_attention_mask:  # Some models were pretrained without a mask.
            mask = valid_frames(lengths, features.shape[1], features.device).long()
        # Skip the model's SpecAugment on short clips: it would mask most of them, or raise.
        masks = config.apply_spec_augment
        room = 3 * config.mask_time_length * max(1, config.mask_time_min_masks)
        has_room = self.training and int(self.output_lengths(lengths.min())) >= room
        config.apply_spec_augment = masks and has_room
        try:
            return self.net(features[:, :, 0], attention_mask=mask).logits
        finally:
            config.apply_spec_augment = masks

    def export(self, folder: Path) -> None:
        """A folder for `from_pretrained` and `pipeline`."""
        import transformers

        space = "|" if "|" not in self.characters else "\u2581"
        tokens = ["<pad>", *(space if c == " " else c for c in self.characters)]
        vocabulary = folder / "vocab.json"
        vocabulary.write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
        tokenizer = transformers.Wav2Vec2CTCTokenizer(str(vocabulary), word_delimiter_token=space)
        transformers.Wav2Vec2Processor(self.extractor, tokenizer).save_pretrained(folder)
        self.extractor.save_pretrained(folder)
        self.net.save_pretrained(folder)
