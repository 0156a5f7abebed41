"""What profile readers and analysis recipes get and give. Times are microseconds, and sizes bytes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from polars import DataFrame, Series

    from glaunch.analysis.profile import Profile


@dataclass(frozen=True, kw_only=True)
class Recording:
    """What one file or folder says about one rank."""

    rank: int | None
    tables: Mapping[str, Mapping[str, Sequence[Any] | Series]]
    """Tables of `Profile` as columns, without `rank`. A column that is left out is null."""
    world_size: int | None = None
    began: float | None = None
    """Seconds since the epoch. Of two recordings of the same steps, the later is used."""
    process: str | None = None
    """What tells one run's process from another's, if a rank's steps can be spread over several files."""
    is_supplement: bool = False
    """Whether it adds to a rank's profile, as a Flight Recorder dump does, and is not one itself."""
    host: str | None = None
    host_uid: str | None = None
    device: int | None = None
    processor: str | None = None
    """What the times of its work are of: `GPU`, `NPU`, `CPU`, or the name of another accelerator."""
    origin_ns: int = 0
    """The time of day from which its steps, spans and events count their `start_us`."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    skipped: Sequence[tuple[str, str]] = ()
    """The path of each part that could not be read, and why."""


class ProfileReader(ABC):
    """A format of profiler output."""

    name: str
    looks_for: str
    """Completes "looked for ...", for when nothing is found."""
    releases_gil: bool = False
    """Whether it leaves its work to libraries that do. It then reads in threads, and can give polars columns."""

    @abstractmethod
    def find(self, files: Sequence[str]) -> Iterable[Sequence[str]]:
        """Claim files, as one list for each recording. The first path of a list names it to the user."""

    @abstractmethod
    def read(self, paths: Sequence[str], size_limit: int) -> Recording:
        """Read one recording, in a child process. What it raises is reported, and the rest goes on."""

    def read_needed(self, paths: Sequence[str], size_limit: int, needed: Collection[str]) -> Recording:
        """As `read`. Of `transfers`, `host_events` and `device_events`, it may leave out what is not `needed`."""
        return self.read(paths, size_limit)


@dataclass(frozen=True, kw_only=True)
class Finding:
    """Something that costs a job time, or will end it."""

    kind: str
    ranks: Sequence[int]
    """The ranks at fault."""
    message: str
    cause: str | None = None
    """`input`, `gc`, `compute`, `device`, `cpu_contention`, or `code` for any other line of the user's."""
    file: str | None = None
    line: int | None = None
    function: str | None = None
    """This and the two above are of the innermost frame that is the user's."""
    share: float | None = None
    """The part of the step time that is at stake, from 0 to 1."""
    advice: str | None = None


@dataclass(frozen=True, kw_only=True)
class RecipeResult:
    tables: Mapping[str, DataFrame] = field(default_factory=dict)
    """One whose name starts with `_` is only for the recipes that need this one. One whose name starts with a
    capital letter also goes into `cluster_analysis.db`."""
    findings: Sequence[Finding] = ()
    skipped: Sequence[tuple[str, str]] = ()
    """What was left out, and why."""
    checks: Mapping[str, str | None] = field(default_factory=dict)
    """Each fault that was looked for, as in `a slow rank`, with `None`, or with why that was not possible."""
    files: Mapping[str, DataFrame | bytes] = field(default_factory=dict)
    """More output, by its path in `glaunch_analysis/`. A table is written as CSV."""


class Recipe(ABC):
    """An analysis, chosen by `glaunch analyze --mode NAME`. The docstring's first line describes it."""

    name: str
    needs: Sequence[str] = ()
    reads: Collection[str] = ("transfers",)
    """Which of `transfers`, `host_events` and `device_events` it uses. They are read only for a recipe that does."""
    is_on_request: bool = False
    """Whether it runs only when it is named, and not with `all`."""
    input: str | None = None
    """Completes "it needs ...", for when it is named and finds nothing to work on."""

    def reduce(self, profile: Profile) -> Mapping[str, DataFrame]:
        """Make small tables, each with a column `rank`, from the events of a few ranks, which are then dropped.

        A rank comes once for each of its files. `run` gets the joined tables, and none if there were no events.
        A recipe that reads events and has no `reduce` gets them all in `run`, which takes far more memory.
        """
        return {}

    @abstractmethod
    def run(self, profile: Profile, tables: Mapping[str, DataFrame]) -> RecipeResult:
        """`tables` are those of the recipes in `needs`. Other recipes run meanwhile, in other threads."""
