"""Node 0 collecting the pictures of all nodes' workers."""

from collections.abc import Callable, Collection

from glaunch.rendezvous.peers import Pictures
from glaunch.supervise.watch import Watch

_PATIENCE = 15.0


class Survey:
    def __init__(self, watch: Watch, nodes: Collection[int], done: Callable[[Pictures], None]) -> None:
        self._awaited, self._done = set(nodes), done
        self._pictures: Pictures = []
        self._cancel = watch.after(_PATIENCE, self._finish)

    def add(self, node: int, pictures: Pictures) -> None:
        if node in self._awaited:
            self._awaited.remove(node)
            self._pictures += pictures
            if not self._awaited:
                self._cancel()
                self._finish()

    def _finish(self) -> None:
        self._awaited = set()
        self._done(sorted(self._pictures, key=lambda picture: picture["rank"]))
