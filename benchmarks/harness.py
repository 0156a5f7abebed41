"""What the benchmarks share: an installed glaunch beside torchrun, and ways to time and weigh them."""

import os
import platform
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Bench:
    folder: Path
    python: str
    glaunch: tuple[str, ...]
    torchrun: tuple[str, ...]
    environment: Mapping[str, str]

    def script(self, name: str, code: str) -> str:
        (self.folder / name).write_text(code)
        return name

    def start(self, command: Sequence[str], stdout: int = subprocess.DEVNULL) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            command,
            cwd=self.folder,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.DEVNULL,
        )

    def seconds(self, command: Sequence[str]) -> float:
        started = time.perf_counter()
        if code := self.start(command).wait():
            raise SystemExit(f"{' '.join(command)} exited with {code}")
        return time.perf_counter() - started

    @contextmanager
    def running(self, command: Sequence[str], workers: int) -> Iterator[list[psutil.Process]]:
        """The launcher and its helpers, while its workers, which must each print their pid, sleep."""
        with self.start(command, subprocess.PIPE) as launcher:
            try:
                assert launcher.stdout is not None
                pids = {int(launcher.stdout.readline()) for _ in range(workers)}
                root = psutil.Process(launcher.pid)
                yield [root, *(child for child in root.children(recursive=True) if child.pid not in pids)]
            finally:
                launcher.terminate()


@contextmanager
def installed() -> Iterator[Bench]:
    """A wheel of this checkout in a new environment that also sees torch, so both launchers share a Python."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        venv.create(folder / "venv", symlinks=True)
        python = str(folder / "venv/bin/python")
        pip = [sys.executable, "-m", "pip", "--quiet"]
        subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", name, ROOT], check=True)
        subprocess.run([*pip, "--python", python, "install", "--no-deps", *folder.glob("*.whl")], check=True)
        packages = next(folder.glob("venv/lib/*/site-packages"))
        (packages / "development.pth").write_text(sysconfig.get_path("purelib"))
        yield Bench(
            folder=folder,
            python=python,
            glaunch=(str(folder / "venv/bin/glaunch"),),
            torchrun=(python, str(Path(sysconfig.get_path("scripts")) / "torchrun")),
            environment={
                **os.environ,
                "GLAUNCH_HOME": str(folder / "state"),
                "XDG_CONFIG_HOME": name,
                "TMPDIR": name,
            },
        )


def medians(rounds: int, *measures: Callable[[], float]) -> list[float]:
    """The measures take turns, so that a slow spell of the machine hits them all."""
    samples = [[measure() for measure in measures] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def describe_machine() -> str:
    cores = len(os.sched_getaffinity(0))
    return (
        f"{cores} cores, {platform.machine()}, Python {platform.python_version()}, torch {version('torch')}"
    )


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def run_measures(*measures: Callable[[Bench], None]) -> None:
    """Those that the command line names, or all."""
    print(describe_machine())
    print_header("Measure", "torchrun", "glaunch", "Ratio")
    with installed() as bench:
        for measure in measures:
            if measure.__name__ in sys.argv[1:] or not sys.argv[1:]:
                measure(bench)


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))
