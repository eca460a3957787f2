"""`harness report`."""

from pathlib import Path

from harness.reporting.results import print_results, read_results


def report(folder: Path) -> int:
    print_results(read_results(folder))
    return 0
