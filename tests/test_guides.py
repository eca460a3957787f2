"""The guides' commands run as they are written, and the manual's links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import timm

from tests.helpers import HANG_S, ROOT, TINY_SPEECH, class_folders, clip, write_manifest

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
PROGRAMS = {"harness": [sys.executable, "-m", "harness"], "python": [sys.executable]}


def blocks(guide, language):
    text = (ROOT / "docs/guides" / f"{guide}.md").read_text()
    return "".join(re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)).splitlines()


def follow(guide, *smaller):
    """The exit codes, and all that was printed. Commands that train get the `smaller` settings."""
    codes, printed = [], ""
    for line in blocks(guide, "bash"):
        program, *words = shlex.split(line)
        words += smaller if words[0] in ("train", "check") else ()
        command = [*PROGRAMS.get(program, [program]), *words]
        done = subprocess.run(command, capture_output=True, text=True, timeout=HANG_S)
        codes.append(done.returncode)
        printed += done.stdout + done.stderr
    return codes, printed.replace(f"{Path.cwd()}/", "")


def test_speech():
    for split, count in ("train", 20), ("test", 4):
        rows = [clip(f"audio/{split}{n}.wav", "ab ba"[: 1 + n % 5]) for n in range(count)]
        write_manifest(f"{split}.jsonl", rows)
    codes, printed = follow("speech", *TINY_SPEECH, "trainer.max_steps=4", "heal.skip_checks=[all]")
    assert codes == [0, 0, 0, 0], printed
    for words in "0 unusable, 0 remarks", "Completed after 4 steps", "4 samples, with the weights":
        assert words in printed
    assert "audio/test3.wav\t" in printed


def test_images():
    model = timm.create_model("test_resnet", num_classes=5)
    timm.models.save_for_hf(model, "hub", safe_serialization=True)
    class_folders("photos", 20), class_folders("test")
    Path("photos/red/torn.jpg").write_bytes(Path("photos/red/0.JPG").read_bytes()[:200])
    shutil.copy("test/red/0.JPG", "new.jpg")
    codes, printed = follow("images", "model.name=hub")
    assert codes == [0, 0, 0, 0], printed
    for words in "step 0: validation", "(red/torn.jpg). Set aside", "recall/blue", "new.jpg\t":
        assert words in printed
    assert timm.create_model("local-dir:runs/photos/export", pretrained=True).num_classes == 2


def test_nan():
    shutil.copy(ROOT / "examples/masked_softmax.py", "mine.py")
    codes, printed = follow("nan")
    assert codes == [0, 1, 1, 0, 0, 0], printed
    for line in blocks("nan", "text"):
        assert re.sub(r"\d\.\d{3,}", "", line) in re.sub(r"\d\.\d{3,}", "", printed)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
