"""Making a forked process look like `python -u SCRIPT` that was just started, and running the script."""

from __future__ import annotations

import atexit
import builtins
import gc
import io
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from importlib.machinery import SourceFileLoader
from typing import Any, NoReturn

_HERE = os.path.dirname(__file__)
_ARCHIVES = {"zipfile": "ZipFile"}


def script_words(argv: list[str]) -> list[str]:
    """`sys.argv` at the start of the worker command `argv`."""
    return [argv[2], *argv[4:]] if argv[2] in ("-m", "-c") else argv[2:]


def first_path(argv: list[str]) -> str:
    if argv[2] in ("-m", "-c"):
        return os.getcwd() if argv[2] == "-m" else os.path.dirname(sys.executable)  # As --run-path sets it.
    return os.path.abspath(argv[2]) if _is_package(argv[2]) else os.path.dirname(os.path.realpath(argv[2]))


def settle_in(request: dict[str, Any], own_variables: set[str], sets_threads: bool, probe: Any) -> None:
    """`own_variables` are those that the preloaded modules have set. With `sets_threads`, the script's count holds."""
    argv = request["argv"]
    for target, fd in enumerate(request["fds"], 1):
        os.dup2(fd, target)
        os.close(fd)
    if not request["has_input"]:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
    threads = os.environ.get("OMP_NUM_THREADS")
    for name, value in request["env"].items():
        # The server was started with the right PYTHONPATH. This one would start the probe in children too.
        if name not in own_variables and name != "PYTHONPATH":
            os.environb[name.encode(errors="surrogateescape")] = value.encode(errors="surrogateescape")
    _bind(request, probe)
    own_threads = os.environ.get("OMP_NUM_THREADS")
    _refresh_libraries(None if sets_threads or own_threads == threads else own_threads)
    probe.show_command(argv)  # The server's own command line was padded to make room.
    sys.argv[:] = script_words(argv)
    sys.path[0] = first_path(argv)
    sys.orig_argv = list(argv)
    probe.start()


def start_plainly(request: dict[str, Any], environ: dict[str, str]) -> NoReturn:
    variables = {**environ, **request["env"]}
    encoded = {os.fsencode(name): value.encode(errors="surrogateescape") for name, value in variables.items()}
    os.execvpe(
        request["argv"][0], [word.encode(errors="surrogateescape") for word in request["argv"]], encoded
    )


def run(argv: list[str]) -> None:
    try:
        _run_main(argv)
    except SystemExit:
        raise
    except BaseException as error:
        _fail(error)


def _is_package(path: str) -> bool:
    return os.path.isdir(path) or path.endswith((".zip", ".pyz"))


def _bind(request: dict[str, Any], probe: Any) -> None:
    # The reaper has tried the same, and told the user of a refusal.
    with suppress(OSError):
        if request["cpus"]:
            os.sched_setaffinity(0, request["cpus"])
    with suppress(OSError, ImportError):
        if request["memory"]:
            probe.load("../memory_policy").MemoryPolicy(*request["memory"]).apply()


def _refresh_libraries(other_threads: str | None) -> None:
    modules: dict[str, Any] = sys.modules
    if "torch" in modules and other_threads and other_threads.isdecimal():
        modules["torch"].set_num_threads(int(other_threads))
    if "multiprocessing" in modules:
        modules["multiprocessing"].current_process().authkey = os.urandom(32)


def _run_main(argv: list[str]) -> None:
    # The same module object, since multiprocessing already knows it by another name.
    main = vars(sys.modules["__main__"])
    for name in [name for name in main if not name.startswith("__")]:
        del main[name]
    main.update(__doc__=None, __builtins__=builtins)
    if argv[2] == "-c":
        exec(compile(argv[3], "<string>", "exec", dont_inherit=True), main)
    elif argv[2] == "-m" or _is_package(argv[2]):
        runpy: Any = import_module("runpy")
        runpy._run_module_as_main(*((argv[3], True) if argv[2] == "-m" else ("__main__", False)))
    else:
        path = os.path.join(os.getcwd(), argv[2]) if sys.version_info >= (3, 9) else argv[2]
        main.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        with open(path, "rb") as file:
            code = compile(file.read(), path, "exec", dont_inherit=True)
        exec(code, main)


def _fail(error: BaseException) -> NoReturn:
    """End as Python does, but without taking the interpreter apart, which with torch outlasts a whole restart."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename.startswith(_HERE):
        trace = trace.tb_next
    error = error.with_traceback(trace)
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, trace
    code: object = 1
    try:
        sys.excepthook(type(error), error, trace)
    except SystemExit as leaving:
        code = leaving.code or 0
    except BaseException:
        sys.__excepthook__(type(error), error, trace)
    with suppress(BaseException):
        import_module("threading")._shutdown()
    atexit._run_exitfuncs()
    leave_at_once(code if isinstance(code, int) else 1, isinstance(error, KeyboardInterrupt))


def leave_at_once(code: int, is_interrupted: bool = False) -> NoReturn:
    """After the exit handlers. Files are finished as their finalizers would finish them."""
    found = gc.get_objects()
    archives = tuple(
        getattr(sys.modules[name], kind) for name, kind in _ARCHIVES.items() if name in sys.modules
    )
    kinds = {kind for kind in set(map(type, found)) if issubclass(kind, (io.IOBase, *archives))}
    files = [one for one in found if type(one) in kinds]
    for stream in (sys.stdout, sys.stderr, *files):
        with suppress(Exception):
            stream.flush()
    # A compressed file gets its ending only as it is closed, and writes that to a plain file.
    for stream in sorted(files, key=lambda one: type(one).__module__ == "_io"):
        with suppress(Exception):
            stream.flush() if type(stream).__module__ == "_io" else stream.close()
    with suppress(Exception):
        import_module("ctypes").CDLL(None).fflush(None)
    if is_interrupted:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    os._exit(code)
