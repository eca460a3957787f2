"""Read faulthandler's dump of the threads' stacks, and tell what a thread is doing."""

import linecache
import re
from dataclasses import dataclass

from harness.process.code_owners import owner_of

ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")  # The dump is ASCII.
# Each of these is matched against "file:function".
DEBUGGER = re.compile(r"(pdb|debugger)\.py:interaction$|pydevd.*:_?do_wait_suspend$")
# Work that takes far longer than a step when all is well.
SLOW_WORK = re.compile(
    r"torch/_dynamo/convert_frame\.py|torch/_inductor/(compile_fx|runtime/triton_heuristics)\.py"
    r"|<frozen importlib|harness/(tracing|state)/|harness/data/storage\.py:pauses"
)
PLACES = {
    "collective": re.compile(r"torch/distributed/distributed_c10d\.py|harness/distributed/"),
    "disk": re.compile(r"harness/state/(files|checkpoints)\.py|torch/serialization\.py"),
    "loader": re.compile(r"harness/data/|torch/utils/data/|guard\.py:_noting_errors"),
}


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str

    @property
    def key(self) -> str:
        return f"{self.file}:{self.function}"

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}" + f" (`{source}`)" * bool(source)


Stack = list[Frame]  # The innermost first.


def parse(dump: str) -> dict[int, Stack]:
    """By thread id."""
    stacks: dict[int, Stack] = {}
    stack: Stack = []
    for line in dump.splitlines():
        if thread := re.match(r"(?:Current t|T)hread (0x[0-9a-f]+)", line):
            stack = stacks[int(thread[1], 16)] = []
        elif frame := re.match(r'  File "(.*)", line (\d+) in (.*)', line):
            file = ESCAPE.sub(lambda code: chr(int(code[0][2:], 16)), frame[1])
            stack.append(Frame(file, int(frame[2]), frame[3]))
    return stacks


def shows(pattern: re.Pattern[str], stack: Stack) -> bool:
    return any(pattern.search(frame.key) for frame in stack)


def within_the_run(stack: Stack) -> Stack:
    """Without the frames that have called the harness."""
    ours = [i for i, frame in enumerate(stack) if owner_of(frame.file) == "harness"]
    return stack[: ours[-1] + 1] if ours else stack


def users_line(stack: Stack) -> Frame | None:
    return next((frame for frame in stack if owner_of(frame.file) == "user"), None)


def place_of(stack: Stack) -> str:
    """A key of PLACES, or else "step"."""
    for frame in stack:
        for place, pattern in PLACES.items():
            # `from_main` only calls a function of ours, and waits for no one meanwhile.
            if pattern.search(frame.key) and (frame.function != "from_main" or frame is stack[0]):
                return place
    return "step"


def in_a_worker(stack: Stack) -> Stack:
    """A forked worker's stack goes on with its parent's frames."""
    start = next((i for i, frame in enumerate(stack) if frame.function == "_bootstrap"), len(stack))
    return stack[:start]
