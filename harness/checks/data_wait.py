"""A run that spends most of its time waiting for its batches."""

from statistics import fmean

from harness.checks.finding import Finding

JUDGED_EVERY_S = 10.0
MIN_STEPS = 10
MIN_WAIT_S = 0.005  # For each step. Handing a batch between processes takes nearly as long.


class DataWait:
    def __init__(self, setting: str) -> None:
        self.setting = setting  # What the user calls the number of loader processes.
        self._steps: list[tuple[float, float]] = []  # The seconds of waiting, and in all.
        self._total_s = 0.0

    def add_step(self, waited_s: float, total_s: float) -> list[Finding]:
        self._steps.append((waited_s, total_s))
        self._total_s += total_s
        if self._total_s < JUDGED_EVERY_S or len(self._steps) < MIN_STEPS:
            return []
        # The longest wait may be the workers' start, or a hiccup of the storage.
        usual, self._steps, self._total_s = sorted(self._steps)[:-1], [], 0.0
        waited_s, total_s = map(fmean, zip(*usual, strict=True))
        if waited_s < max(total_s / 2, MIN_WAIT_S):
            return []
        text = (
            f"The run spends {waited_s / total_s:.0%} of its time waiting for data, "
            f"{1000 * waited_s:.0f} ms for each step. Raise {self.setting}, as far as there are "
            "free cores, or read from a faster disk."
        )
        return [Finding("data_wait", text)]
