"""`harness report`."""

from pathlib import Path

from harness.errors import describe
from harness.process.output import say
from harness.reporting.page.run_page import write_run_page
from harness.reporting.page.sweep_page import write_sweep_page
from harness.reporting.results import Result, print_results, read_results
from harness.state.run_folder import RunFolder


def report(folder: Path, shows_samples: bool) -> int:
    results = read_results(folder)
    print_results(results)
    write_pages(folder, results, shows_samples)
    return 0


def write_pages(
    path: Path, results: list[Result], shows_samples: bool = True, only_missing: bool = False
) -> None:
    """Of a run, or of a sweep and its jobs. A folder that is read-only still has its table."""
    folder = RunFolder(path)
    try:
        if folder.is_used() or folder.job.exists():
            write_run_page(folder.path, shows_samples)
        else:
            for job in (RunFolder(folder.path / result.name) for result in results):
                if not (only_missing and job.summary.exists() and job.report.exists()):
                    write_run_page(job.path, shows_samples)
            write_sweep_page(folder.path, results, shows_samples)
    except OSError as error:
        say(f"{folder.report} was not written: {describe(error)}")
    else:
        say(f"Report: {folder.report}")
