"""The reader of Ascend's databases."""

from collections.abc import Collection, Iterable, Sequence

import glaunch
from glaunch_plugins.profiles.ascend import rank_folders
from glaunch_plugins.profiles.vocabulary import EVENTS


class AscendDbReader(glaunch.ProfileReader):
    name = "ascend-db"
    looks_for = "ASCEND_PROFILER_OUTPUT/analysis.db"
    releases_gil = True

    def find(self, files: Sequence[str]) -> Iterable[Sequence[str]]:
        return rank_folders(files, lambda name: name == "analysis.db")

    def read(self, paths: Sequence[str], size_limit: int) -> glaunch.Recording:
        return self.read_needed(paths, size_limit, {"transfers", *EVENTS})

    def read_needed(
        self, paths: Sequence[str], size_limit: int, needed: Collection[str]
    ) -> glaunch.Recording:
        # It loads polars, after which the other readers could not have children.
        from glaunch_plugins.profiles.ascend_tables import read_rank

        return read_rank(paths, size_limit, needed)
