"""Start Python programs as forks of the test process, which has spent seconds on their imports.

Each is still a process of its own, with its own environment, streams and signals. That includes
those which torchrun or a sweep starts. `python -c` gets a new interpreter, and so does every
program of a test that is marked `new_interpreters`.
"""

import atexit
import faulthandler
import gc
import io
import logging
import os
import runpy
import signal
import stat
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

real_start = subprocess.Popen.__init__


def start(process, args, *more, **options):
    """Stands in for `Popen.__init__`."""
    words = (
        [str(word) for word in args if word not in ("-u", "-P")]
        if isinstance(args, list | tuple)
        else []
    )
    if words[:1] == [sys.executable] and (words[1] == "-m" or words[1].endswith(".py")):
        prepare = options.get("preexec_fn") or (lambda: None)
        environment = dict(options.get("env") or os.environ)
        options["preexec_fn"] = lambda: _run(words[1:], environment, prepare)
    real_start(process, args, *more, **options)


def _run(words, environment, prepare):
    """It runs between fork and exec, and never returns."""
    code = 1
    try:
        _forget_the_parent(environment)
        prepare()
        _drop_connections()
        if words[0] == "-m":
            sys.argv, sys.path[:0] = words[1:], [os.getcwd()]
            sys.modules.pop(words[1], None)
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv, sys.path[:0] = words, [str(Path(words[0]).absolute().parent)]
            runpy.run_path(words[0], run_name="__main__")
        code = 0
    except SystemExit as ending:
        code = ending.code if isinstance(ending.code, int) else int(bool(ending.code))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        atexit._run_exitfuncs()
        os._exit(code)


def _forget_the_parent(environment):
    os.environ.clear()
    os.environ.update(environment)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(io.FileIO(number, "w", closefd=False), write_through=True)
        for number in (1, 2)
    )
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # As Python does at its start.
        signal.signal(number, signal.SIG_IGN)
    for name in [name for name in sys.modules if name == "mine" or name.startswith("tests.")]:
        del sys.modules[name]  # They read the environment, or come from the test's folder.
    logging.root.handlers.clear()
    faulthandler.enable()
    atexit._clear()
    gc.freeze()
    gc.enable()


def _drop_connections():
    """Their other ends wait for them to close. Objects still hold the numbers, so those stay."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for number in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if number > 2 and not stat.S_ISREG(os.fstat(number).st_mode):
                os.dup2(nowhere, number, inheritable=False)
