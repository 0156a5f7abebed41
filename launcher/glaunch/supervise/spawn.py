"""Starting one worker. This runs in the keeper, which has one thread and so may fork freely."""

import os
import resource
import signal
from collections.abc import Mapping, Sequence
from typing import NoReturn

from glaunch.errors import CANNOT_RUN
from glaunch.supervise import linux

# Python ignores the first two, and a shell ignores the others in a job started with `&`.
_BACK_TO_DEFAULT = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)


def spawn(
    argv: Sequence[str],
    variables: Mapping[str, str],
    outputs: Sequence[int],
    has_input: bool,
    file_limits: tuple[int, int],
) -> int:
    """Return the worker's pid once it runs its program, or raise the `OSError` that kept it from that."""
    environment = {
        **os.environb,
        **{os.fsencode(name): os.fsencode(text) for name, text in variables.items()},
    }
    keeper = os.getpid()
    failure, report = os.pipe()
    try:
        try:
            if (pid := os.fork()) == 0:
                _become_worker(argv, environment, outputs, has_input, file_limits, keeper, report)
        finally:
            os.close(report)
        if error_number := os.read(failure, 16):
            os.waitpid(pid, 0)
            raise OSError(int(error_number), os.strerror(int(error_number)), argv[0])
    finally:
        os.close(failure)
    return pid


def _become_worker(
    argv: Sequence[str],
    environment: Mapping[bytes, bytes],
    outputs: Sequence[int],
    has_input: bool,
    file_limits: tuple[int, int],
    keeper: int,
    report: int,
) -> NoReturn:
    try:
        # Its own session keeps the terminal's Ctrl-C from it, and still lets it read the keyboard.
        os.setsid()
        linux.die_with_parent(keeper)
        if not has_input:
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(outputs[0], 1)
        os.dup2(outputs[1], 2)
        resource.setrlimit(resource.RLIMIT_NOFILE, file_limits)
        signal.set_wakeup_fd(-1)
        for number in _BACK_TO_DEFAULT:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        os.execvpe(argv[0], list(argv), environment)
    except OSError as error:
        os.write(report, b"%d" % (error.errno or 0))
    finally:
        os._exit(CANNOT_RUN)
