"""Giving a worker a terminal of its own, so that it draws bars and colours as it would alone."""

import fcntl
import os
import struct
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from glaunch.output.terminal import display_width, terminal_size


def open_pseudo_terminal(real: int, prefix: bytes) -> tuple[int, int]:
    """The end to read and the worker's end."""
    ours, theirs = os.openpty()
    modes = termios.tcgetattr(theirs)
    modes[1] &= ~termios.OPOST  # Otherwise every newline would reach the logs as CRLF.
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    fit(ours, real, prefix)
    return ours, theirs


def fit(pseudo: int, real: int, prefix: bytes) -> None:
    """Size a worker's terminal to the room that the prefix leaves on the real one."""
    columns, lines = terminal_size(real)
    size = struct.pack("HHHH", lines, max(columns - display_width(prefix), 10), 0, 0)
    with suppress(OSError):
        fcntl.ioctl(pseudo, termios.TIOCSWINSZ, size)


@contextmanager
def keyboard_restored() -> Iterator[None]:
    """A worker that is killed at a debugger's prompt leaves the terminal without echo."""
    modes = termios.tcgetattr(0) if _has_the_keyboard() else None
    try:
        yield
    finally:
        with suppress(termios.error):
            # A pager at the other end of a pipe sets its own modes, which must stay.
            if modes and os.isatty(1) and _has_the_keyboard() and termios.tcgetattr(0) != modes:
                termios.tcsetattr(0, termios.TCSANOW, modes)


def _has_the_keyboard() -> bool:
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False
