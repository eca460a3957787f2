"""Runs the programs of a range of seeds, and lists those that the harness harms."""

import argparse
import logging
import time
from collections import defaultdict
from functools import partial

import torch

from benchmarks.generated.oracle import find_harm
from benchmarks.generated.programs import Program, draw, shrink
from benchmarks.jobs import print_table


def shows(kind: str, program: Program) -> bool:
    harm = find_harm(program)
    return harm is not None and harm.kind == kind


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.generated", description=__doc__)
    parser.add_argument("--count", type=int, default=100, help="the number of programs")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first program")
    parser.add_argument("--shrink", action="store_true", help="minimise each harmed program")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable()  # The trainers have no `quiet`.
    seeds_by_kind = defaultdict(list)
    seconds = 0.0
    for seed in range(arguments.first, arguments.first + arguments.count):
        program = draw(seed)
        start = time.monotonic()
        harm = find_harm(program)
        seconds += time.monotonic() - start
        if harm is None:
            continue
        seeds_by_kind[harm.kind].append(seed)
        print(f"seed {seed}: {harm.kind} ({harm.detail}): {program}", flush=True)
        if arguments.shrink:
            print(f"  shrunk: {shrink(program, partial(shows, harm.kind))}", flush=True)
    print(f"\n{arguments.count} programs took {seconds:.0f} s, without shrinking.\n")
    rows = ([kind, len(seeds), " ".join(map(str, seeds))] for kind, seeds in seeds_by_kind.items())
    print_table(["Harm", "Programs", "Seeds"], rows)
    raise SystemExit(1 if seeds_by_kind else 0)


if __name__ == "__main__":
    main()
