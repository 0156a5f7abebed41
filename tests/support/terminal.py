"""A real pseudo-terminal, and a terminal emulator that shows what a person would see on it."""

import fcntl
import os
import select
import struct
import termios

import pyte

from support.project import wait_for


class Terminal:
    def __init__(self, project, *words, columns=80, env=None, **options):
        self.screen = pyte.Screen(columns, 40)
        self._emulator = pyte.ByteStream(self.screen)
        self.master, self.slave = os.openpty()
        self.resize(columns)
        self.process = project.start(
            *words,
            env={"TERM": "xterm", **(env or {})},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(self.slave, termios.TIOCSCTTY, 0),
            **{"stdin": self.slave, "stdout": self.slave, "stderr": self.slave, **options},
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self.master)
        os.close(self.slave)

    @property
    def rows(self):
        while select.select([self.master], [], [], 0)[0]:
            self._emulator.feed(os.read(self.master, 65536))
        return "\n".join(row.rstrip() for row in self.screen.display).rstrip().splitlines()

    def resize(self, columns):
        self.screen.resize(40, columns)
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("HHHH", 40, columns, 0, 0))

    def type(self, text):
        os.write(self.master, text.encode())

    def expect(self, text):
        try:
            wait_for(lambda: any(text in row for row in self.rows), repr(text))
        except AssertionError as error:
            raise AssertionError("\n".join([str(error), *self.rows])) from None

    def wait(self):
        wait_for(lambda: (self.rows, self.process.poll())[1] is not None, "the end")
        return self.process.returncode

    def colour_of(self, text):
        line, row = next((line, row) for line, row in enumerate(self.rows) if text in row)
        return self.screen.buffer[line][row.index(text)].fg
