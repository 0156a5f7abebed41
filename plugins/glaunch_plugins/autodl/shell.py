"""The way into an instance."""

from glaunch_plugins.autodl.cloud import Login
from glaunch_plugins.autodl.ledger import Ledger, Record


class Shell:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def renew(self, record: Record, login: Login, seconds: float) -> None:
        raise NotImplementedError

    def inspect(self, record: Record, login: Login) -> tuple[str | None, bool]:
        raise NotImplementedError

    def mark(self, record: Record, login: Login, run: str | None) -> None:
        raise NotImplementedError
