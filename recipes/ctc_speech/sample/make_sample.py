"""Make the built-in synthetic speech sample: digit strings spoken by eSpeak NG.

Needs the `espeak-ng` program. Each voice's clips stand end to end in one Opus file, and the
manifests point into it. Validation has voices that training lacks.
"""

import io
import json
import random
import subprocess
from pathlib import Path

import soundfile
import torch
import torchaudio

HERE = Path(__file__).parent
RATE = 16000
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
VOICES = {
    "train": [
        *("en-us+m1", "en-us+f2", "en-us+m4", "en-us+f4"),
        *("en-gb+m2", "en-gb+f1", "en-gb-x-rp+m3", "en-gb-scotland+f3"),
    ],
    "valid": ["en-us+m7", "en-gb+f2"],
}
CLIPS_PER_VOICE = {"train": 50, "valid": 30}


def speak(text: str, voice: str, rng: random.Random) -> torch.Tensor:
    speed, pitch = rng.randint(130, 180), rng.randint(30, 70)
    command = ["espeak-ng", "--stdout", "-z", "-v", voice, "-s", str(speed), "-p", str(pitch), text]
    wav = subprocess.run(command, check=True, capture_output=True).stdout
    audio, rate = soundfile.read(io.BytesIO(wav), dtype="float32")
    audio = torchaudio.functional.resample(torch.from_numpy(audio), rate, RATE)
    # A pause on both sides, and a whole number of hundredths of a second.
    return torch.nn.functional.pad(0.8 * audio, (1600, 1600 + -len(audio) % 160))


def main() -> None:
    rng = random.Random(0)
    for split, voices in VOICES.items():
        rows = []
        for voice in voices:
            name = f"synthetic-{voice.replace('+', '-')}.opus"
            clips: list[torch.Tensor] = []
            for _ in range(CLIPS_PER_VOICE[split]):
                text = " ".join(rng.choices(DIGITS, k=rng.randint(1, 4)))
                offset = sum(map(len, clips)) / RATE
                clips.append(speak(text, voice, rng))
                place = {"offset": offset, "duration": len(clips[-1]) / RATE}
                rows.append({"audio_filepath": name, **place, "text": text, "speaker": voice})
            audio = torch.cat(clips).numpy()
            soundfile.write(HERE / name, audio, RATE, "OPUS", format="OGG", compression_level=0.95)
        (HERE / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
