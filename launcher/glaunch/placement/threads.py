"""The variables that size thread pools. It also runs in workers, for `bind_cpu`."""

from __future__ import annotations

from collections.abc import Mapping

OPENMP = "OMP_NUM_THREADS"
_KIN = ("MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_ALL = (OPENMP, *_KIN, "NUMEXPR_NUM_THREADS")


def invalid_variables(environ: Mapping[str, str]) -> list[str]:
    """OpenMP also takes a list, with a count for each level of nesting."""
    return [
        name
        for name in _ALL
        if name in environ
        and not all(part.strip().isdecimal() and int(part) > 0 for part in environ[name].split(","))
    ]


def thread_variables(threads: int | None, fallback: int, environ: Mapping[str, str]) -> dict[str, str]:
    """What to set for `threads`. An invalid value is replaced even without it, by `fallback`."""
    invalid = invalid_variables(environ)
    if OPENMP in environ and OPENMP not in invalid:
        # The other libraries follow the user's OpenMP count only as long as their own are unset.
        return dict.fromkeys(invalid, environ[OPENMP].partition(",")[0].strip())
    unset = [name for name in (OPENMP, *_KIN) if name not in environ] if threads else []
    return dict.fromkeys(unset + invalid, str(threads or fallback))
