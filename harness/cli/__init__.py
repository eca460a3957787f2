"""The `harness` command. Each verb imports what it needs, so `--help` answers at once."""

import argparse
import io
import itertools
import logging
import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

from harness import __version__
from harness.errors import (
    EXIT_BAD_INPUT,
    EXIT_FAILED,
    EXIT_INTERRUPTED,
    InputError,
    NeedsNewProcess,
)
from harness.process.output import discard, forgiving_output, printable, say_error
from harness.process.restart import restart

TRAIN_EXAMPLES = """examples:
  harness train recipe=ctc_speech data.train=train.jsonl data.valid=test.jsonl
  harness train recipe=vision data.train=photos/ optim.lr=1e-3
  harness train recipe=vision drill=nan_sample
  harness train resume=runs/vision/RUN
  harness train --multirun optim.lr=1e-3,3e-3
  harness train recipe=vision --cfg job     (print every setting)"""

TIMESTAMPS = ("json", "srt")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="harness", description="A trainer that heals its runs.")
    parser.add_argument("--version", action="version", version=f"harness {__version__}")
    verbs = parser.add_subparsers(dest="verb", required=True)
    train = verbs.add_parser(
        "train",
        help="train a recipe: ctc_speech, vision or vision_multilabel",
        epilog=TRAIN_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    check = verbs.add_parser("check", help="read all the data, try the model, list each problem")
    for verb in (train, check):
        verb.add_argument("overrides", nargs="*", help="Hydra's overrides (key=value) and flags")

    _add_run(verbs.add_parser("run", help="heal a training script that nobody has changed"))
    doctor = verbs.add_parser("doctor", help="test this machine's devices with real faults")
    doctor.add_argument("--device", action="append", help="default: the CPU and each accelerator")
    report = verbs.add_parser(
        "report", help="print a run's or a sweep's results, and write its page"
    )
    report.add_argument("folder", type=Path, help="a run's or a sweep's folder")
    report.add_argument(
        "--no-samples", dest="shows_samples", action="store_false", help="for private data"
    )
    evaluate = verbs.add_parser("evaluate", help="score a trained model, sample by sample")
    predict = verbs.add_parser("predict", help="print what a trained model makes of some files")
    export = verbs.add_parser("export", help="write a trained model for use without this package")
    for verb in (evaluate, predict, export):
        others = "" if verb is export else ", an export, or a model's name on the hub"
        verb.add_argument("run", type=Path, help=f"a run folder, one of its checkpoints{others}")
        verb.add_argument("--best", action="store_true", help="take best.pt, not the last weights")
    evaluate.add_argument(
        "overrides",
        nargs="*",
        help="the data (default: the run's validation data), data.*=... and recipe.scoring.*=...",
    )
    evaluate.add_argument("--against", type=Path, metavar="OTHER", help="a model to compare with")
    evaluate.add_argument("--output", type=Path, help="default: a new folder in RUN/evaluations")
    predict.add_argument("inputs", nargs="+", help="files, folders or manifests, and data.*=...")
    predict.add_argument("--log-probs", type=Path, metavar="FOLDER", help="also write .npy files")
    export.add_argument("--onnx", action="store_true", help="write model.onnx, for onnxruntime")
    _add_speech_flags(evaluate, predict)
    export.add_argument("output", type=Path, nargs="?", help="a new folder (default: RUN/export)")

    replay = verbs.add_parser("replay", help="run the failing step of a post-mortem again")
    replay.add_argument("folder", type=Path, help="a failed run, or its postmortem folder")
    replay.add_argument("--debug", action="store_true", help="open pdb at the bad operation")
    for verb, default in ((evaluate, "auto"), (predict, "auto"), (replay, "cpu")):
        verb.add_argument("--device", default=default, help=f"default: {default}")
    for verb in (train, check, evaluate, predict, export, replay):
        verb.add_argument(
            "--trust", action="store_true", help="run the code that a stored run names"
        )
    return parser


def _add_run(run: argparse.ArgumentParser) -> None:
    run.add_argument("--run-dir", type=Path, metavar="DIR", help="default: a new folder in runs/")
    run.add_argument("--watch", action="store_true", help="only warn, and change nothing")
    run.add_argument("--replay", type=Path, metavar="RUN_DIR", help="take its failing step again")
    run.add_argument("--debug", action="store_true", help="open pdb at the bad operation")
    run.add_argument("-m", dest="is_a_module", action="store_true", help="SCRIPT is a module")
    run.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]")


def _add_speech_flags(evaluate: argparse.ArgumentParser, predict: argparse.ArgumentParser) -> None:
    groups = [verb.add_argument_group("speech") for verb in (evaluate, predict)]
    for group in groups:
        group.add_argument("--beam", type=int, metavar="WIDTH", help="search, and not greedily")
        group.add_argument("--lm", type=Path, metavar="ARPA", help="search with a language model")
        group.add_argument("--lm-weight", type=float, metavar="X", help="on its log-probabilities")
        group.add_argument("--word-bonus", type=float, metavar="X", help="added for each word")
    scoring, timing = groups
    scoring.add_argument("--tune", action="store_true", help="find the best two for this data")
    timing.add_argument(
        "--timestamps", nargs="?", const="json", choices=TIMESTAMPS, help="time each word"
    )
    timing.add_argument("--output", type=Path, metavar="FOLDER", help="write those to files")


def _parse(argv: list[str]) -> argparse.Namespace:
    """Parse a command line in which paths may follow flags.

    argparse leaves such paths unparsed, and would take a path after `--timestamps` for that flag's
    optional value. Both cases are corrected here.
    """
    for place, (flag, after) in enumerate(itertools.pairwise(argv) if argv[:1] != ["run"] else ()):
        if flag == "--timestamps" and Path(after).exists() and after not in TIMESTAMPS:
            argv = [*argv[:place], "--timestamps=json", *argv[place + 1 :]]
    options, rest = (parser := _parser()).parse_known_args(argv)
    listed = getattr(options, "inputs", getattr(options, "overrides", None))
    if rest and (listed is None or any(text.startswith("-") for text in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if listed is not None:
        listed += rest
    return options


def main(argv: list[str] | None = None) -> int:
    is_the_command, argv = argv is None, sys.argv[1:] if argv is None else argv
    if argv[:1] in (["train"], ["check"]) and not {"-h", "--help"} & set(argv):
        options = {"verb": argv[0], "arguments": argv[1:]}  # These are Hydra's to parse.
    else:
        options = vars(_parse(argv))
    verb = str(options.pop("verb"))
    # The user's script owns the process, so leave its streams and exceptions alone.
    if verb == "run":
        return import_module("harness.cli.run").run(**options)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names and transcripts come in any script.
        sys.stdout.reconfigure(errors="backslashreplace")
    if logging.lastResort:  # It prints the warnings that come before a run has its console.
        logging.lastResort.setFormatter(_Printable())
    with forgiving_output() if verb == "train" else nullcontext():
        return _carry_out(verb, options, is_the_command)


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def _carry_out(verb: str, options: dict[str, Any], is_the_command: bool) -> int:
    try:
        exit_code = getattr(import_module(f"harness.cli.{verb}"), verb)(**options)
        print(end="", flush=True)
        return exit_code
    except BrokenPipeError:  # As after `| head`.
        discard(sys.stdout)
        return EXIT_FAILED
    except NeedsNewProcess as lost:
        # Restarting replaces the process, which a program that calls `main` would not expect.
        if is_the_command:
            restart(lost)
        return EXIT_FAILED
    except InputError as error:
        say_error(error)
        return EXIT_BAD_INPUT
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
