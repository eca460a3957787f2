"""CTC turns NaN on targets that fit their clips, until their repeats are counted.

Such clips never reach a kernel, the log says which kernel runs, and validation counts them. A
drill adds a NaN gradient that does not reproduce, which is redone and recorded.
"""

import json
import tempfile
from importlib import resources
from pathlib import Path

from harness.cli import main as harness_command


def main() -> int:
    sample = resources.files("harness.recipes.ctc_speech") / "sample"
    with tempfile.TemporaryDirectory() as folder:
        for split in ("train", "valid"):
            rows = list(map(json.loads, (sample / f"{split}.jsonl").read_text().splitlines()))
            for number, row in enumerate(rows):
                row["audio_filepath"] = str(sample / row["audio_filepath"])
                if number % 100 == 0:  # 20 letters a second, for a model that gives 25 frames.
                    row["text"] = "e" * round(20 * row["duration"])
            Path(folder, split).write_text("\n".join(map(json.dumps, rows)))
        data = f"data.train={folder}/train", f"data.valid={folder}/valid"
        return harness_command(["train", *data, "drill=nan_gradient", "trainer.max_steps=150"])


if __name__ == "__main__":
    raise SystemExit(main())
