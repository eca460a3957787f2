"""Write manifests of the dialogue of Fish Fillets NG, a second corpus for the speech defaults.

    apt-get install fillets-ng-data fillets-ng-data-cs     # Or fillets-ng-data-nl.
    python -m benchmarks.fillets cs FOLDER

The recordings and their transcripts are by ALTAR interactive and the Fish Fillets NG team, under
the GPL. They stay where Debian puts them. Every tenth level of the game goes into the test set.
"""

import argparse
import json
import re
from pathlib import Path

GAME = Path("/usr/share/games/fillets-ng")
STRING = r'"((?:[^"\\]|\\.)*)"'
LINE = re.compile(rf"dialogId\(\s*{STRING}(?:(?!dialogId).)*?dialogStr\(\s*{STRING}", re.DOTALL)


def rows_of(level: str, language: str) -> list[dict[str, str]]:
    clips = {clip.stem: clip for clip in (GAME / "sound" / level).glob(f"**/{language}/*.ogg")}
    scripts = sorted((GAME / "script" / level).glob(f"*dialogs_{language}.lua"))
    said = dict(line for script in scripts for line in LINE.findall(script.read_text("utf-8")))
    return [
        {"audio": str(clips[name]), "text": re.sub(r"\\(.)", r"\1", text), "group": level}
        for name, text in said.items()
        if name in clips
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("language", choices=["cs", "nl"])
    parser.add_argument("folder", type=Path)
    given = parser.parse_args()
    names = sorted(level.name for level in (GAME / "sound").iterdir())
    levels = [rows for name in names if (rows := rows_of(name, given.language))]
    splits = {"train": [rows for n, rows in enumerate(levels) if n % 10], "test": levels[::10]}
    given.folder.mkdir(parents=True, exist_ok=True)
    for name, own in splits.items():
        lines = [json.dumps(row, ensure_ascii=False) + "\n" for rows in own for row in rows]
        (given.folder / f"{name}.jsonl").write_text("".join(lines), "utf-8")
        print(f"{name}.jsonl: {len(lines)} clips of {len(own)} levels")


if __name__ == "__main__":
    main()
