"""Fine-tune wav2vec2 with the Transformers Trainer, on a copy of a corpus with four broken clips.

python -m examples.wav2vec2_trainer path/to/an4/train.jsonl
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import transformers

from harness.integrations.transformers import Trainer  # In place of Transformers' own.

MODEL = "facebook/wav2vec2-base-960h"
CLIPS = 160
BROKEN = {12: "truncated", 57: "NaN", 101: "missing", 140: "too short for its transcript"}


class Clips:
    def __init__(self, rows: list[dict[str, Any]], processor: Any) -> None:
        self.rows, self.processor = rows, processor

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        audio, rate = soundfile.read(self.rows[index]["audio_filepath"], dtype="float32")
        return {
            "input_values": self.processor(audio=audio, sampling_rate=rate).input_values[0],
            "labels": self.processor(text=self.rows[index]["text"].upper()).input_ids,
        }

    def pad(self, items: list[dict[str, Any]]) -> Any:
        audio = [{"input_values": item["input_values"]} for item in items]
        text = [{"input_ids": item["labels"]} for item in items]
        batch = self.processor.feature_extractor.pad(audio, return_tensors="pt")
        labels = self.processor.tokenizer.pad(text, return_tensors="pt")
        batch["labels"] = labels.input_ids.masked_fill(labels.attention_mask == 0, -100)
        return batch


def broken_copy(manifest: Path, folder: Path) -> list[dict[str, Any]]:
    rows = [json.loads(line) for line in manifest.read_text().splitlines()[:CLIPS]]
    for index, row in enumerate(rows):
        source = manifest.parent / row["audio_filepath"]
        row["audio_filepath"] = path = Path(shutil.copyfile(source, folder / source.name))
        audio, rate = soundfile.read(path)
        match BROKEN.get(index):
            case "truncated":
                path.write_bytes(path.read_bytes()[:200])
            case "NaN":
                audio[100] = np.nan
                soundfile.write(path, audio, rate, "FLOAT", format="WAV")
            case "missing":
                path.unlink()
            case "too short for its transcript":
                row["text"] = " ".join(["seven"] * 100)
    return rows


def main(manifest: Path, name: str = MODEL) -> list[int]:
    """Returns the indices of the clips that were set aside."""
    transformers.set_seed(0)
    processor = transformers.Wav2Vec2Processor.from_pretrained(name)
    model = transformers.Wav2Vec2ForCTC.from_pretrained(name, ctc_loss_reduction="mean")
    model.freeze_feature_encoder()
    args = transformers.TrainingArguments(
        "runs/wav2vec2",
        num_train_epochs=1,
        per_device_train_batch_size=4,
        learning_rate=1e-5,
        logging_steps=10,
        save_strategy="no",
    )
    with tempfile.TemporaryDirectory() as folder:
        clips = Clips(broken_copy(manifest, Path(folder)), processor)
        trainer = Trainer(model, args, data_collator=clips.pad, train_dataset=clips)
        trainer.train()
    assert trainer.summary is not None
    listed = Path(trainer.summary.run_dir, "quarantine.jsonl").read_text().splitlines()
    return sorted(json.loads(line)["id"] for line in listed)


if __name__ == "__main__":
    print(f"Set aside: {main(Path(sys.argv[1]))}. Broken: {sorted(BROKEN)}.")
