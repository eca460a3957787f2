"""`make gpu-check`: the doctor, the device tests and a short benchmark, with logs in one folder.

It uses the standard library alone, since it may first have to install the rest.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parent.parent
BUDGET_S = 530  # For all parts together.
WORKERS = str(min(4, os.cpu_count() or 1))  # For the tests. Each has a CUDA context.
HAS_A_GPU = "import sys, torch; torch.accelerator.is_available() or sys.exit('torch sees no GPU.')"
# Each part's arguments to Python, and its share of the time that is left.
PARTS = {
    "doctor": (["-m", "harness", "doctor"], 0.3),
    "gpu": (["-c", HAS_A_GPU], 0.1),
    "tests": (["-m", "pytest", "tests/device", "--device=real", "-n", WORKERS, "--tb=short"], 0.75),
    "overhead": (["-m", "benchmarks.device"], 1.0),
}


def run(arguments: list[str], log: Path, limit_s: float, environment: dict[str, str]) -> str:
    with (
        log.open("w") as file,
        subprocess.Popen(
            [sys.executable, "-u", *arguments],
            cwd=ROOT,
            env=environment,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as process,
    ):
        try:
            return "FAILED" if process.wait(limit_s) else "ok"
        except subprocess.TimeoutExpired:
            return "FAILED: out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the folder for the results")
    parser.add_argument("--wheels", type=Path, help="a folder with what this Python lacks")
    options, started = parser.parse_args(), time.monotonic()
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as site:
        if wheels := list(options.wheels.glob("*.whl") if options.wheels else ()):
            install = "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--target", site
            subprocess.run([sys.executable, *install, *wheels], check=True)
        paths = str(ROOT), os.environ.get("PYTHONPATH"), site
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        lines = []
        for name, (arguments, share) in PARTS.items():
            begun, log = time.monotonic(), options.out / f"{name}.txt"
            result = run(arguments, log, share * (started + BUDGET_S - begun), environment)
            lines.append(f"{name}: {result}, in {time.monotonic() - begun:.0f} s. See {log.name}.")
            print(lines[-1], flush=True)
            if name == "gpu" and result != "ok":  # Every test would skip, and so seem to pass.
                break
    (options.out / "summary.txt").write_text("".join(f"{line}\n" for line in lines))
    print(f"The results are in {options.out}.")
    return any("FAILED" in line for line in lines)


if __name__ == "__main__":
    sys.exit(main())
