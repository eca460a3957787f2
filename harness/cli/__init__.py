"""The `harness` command. Each verb imports what it needs, so `--help` answers at once."""

import argparse
import sys
from pathlib import Path

from harness.errors import InputError

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 75  # EX_TEMPFAIL: the run is saved, and can be resumed.

TRAIN_EXAMPLES = """examples:
  harness train recipe=ctc_speech data.train=train.jsonl data.valid=test.jsonl
  harness train recipe=vision data.train=photos/ optim.lr=1e-3
  harness train recipe=vision drill=nan_sample
  harness train resume=runs/vision/RUN
  harness train --multirun optim.lr=1e-3,3e-3
  harness train recipe=vision --cfg job     (print every setting)"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="harness", description="A trainer that heals its runs.")
    verbs = parser.add_subparsers(dest="verb", required=True)
    train = verbs.add_parser(
        "train",
        help="train a recipe: ctc_speech, vision or vision_multilabel",
        epilog=TRAIN_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    train.add_argument("overrides", nargs="*", help="Hydra's overrides (key=value) and flags")
    replay = verbs.add_parser("replay", help="run the failing step of a post-mortem again")
    replay.add_argument("folder", type=Path, help="a failed run, or its postmortem folder")
    replay.add_argument("--trust", action="store_true", help="import the code that it names")
    replay.add_argument("--debug", action="store_true", help="open pdb at the bad operation")
    replay.add_argument("--device", default="cpu", help="default: cpu")
    return parser


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    try:
        if argv[:1] == ["train"] and not {"-h", "--help"} & set(argv):
            from harness.cli.train import train

            return train(argv[1:])
        arguments = _parser().parse_args(argv)
        from harness.cli.replay import replay

        return replay(arguments.folder, arguments.trust, arguments.debug, arguments.device)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT
