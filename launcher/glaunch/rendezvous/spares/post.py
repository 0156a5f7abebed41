"""Signed questions between any two nodes, each on a connection of its own."""

import errno
import json
import os
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Literal

from glaunch.process.event_loop import EventLoop
from glaunch.rendezvous.connection import Connection, Message, is_proof, proof
from glaunch.system.addresses import plain
from glaunch.system.ports import listening_socket

Address = tuple[str, int]
Answer = Message | Literal["dead", "silent"]
"""A node is dead if its machine refuses the call: its launcher has gone, and has taken its workers along."""

_LONGEST_MESSAGE, _MOST_CALLERS = 1 << 20, 2048
ANSWER_TIME, _CALLERS_TIME = 1.0, 10.0


class Post:
    """`answer` gets a question and the address that it came from."""

    def __init__(
        self, loop: EventLoop, port: int, key: str, answer: Callable[[Message, str], Message]
    ) -> None:
        self.loop, self._key, self._answer = loop, key, answer
        self._listener = listening_socket(port)
        self.port: int = self._listener.getsockname()[1]
        self._callers: set[Connection] = set()
        loop.listen(self._listener.fileno(), self._accept)

    def ask(
        self, targets: Mapping[int, Address], question: Message, done: Callable[[int, Answer], None]
    ) -> None:
        """`done` is called once for each node."""
        nonce = os.urandom(8).hex()
        letter = self._signed("question", {**question, "nonce": nonce})
        for node, address in targets.items():
            try:
                _Call(self, address, letter, nonce, ANSWER_TIME + len(targets) / 200, partial(done, node))
            except OSError:
                done(node, "silent")

    def close(self) -> None:
        self.loop.forget(self._listener.fileno())
        self._listener.close()
        while self._callers:
            self._callers.pop().close()

    def link(
        self, connection: socket.socket, role: str, take: Callable[[Message], None], lose: Callable[[], None]
    ) -> Connection:
        def check(_: Connection, message: Message) -> None:
            if not is_proof(message["proof"], self._key, role, message["body"]):
                raise ValueError
            take(json.loads(message["body"]))

        link = Connection(connection, self.loop, _CALLERS_TIME, check, lambda *_: lose())
        link.limit = _LONGEST_MESSAGE
        return link

    def _signed(self, role: str, content: Message) -> Message:
        return {"body": (body := json.dumps(content)), "proof": proof(self._key, role, body)}

    def _accept(self) -> None:
        def hang_up() -> None:
            cancel()
            self._callers.discard(link)
            link.close()

        def reply(question: Message) -> None:
            link.send(
                "post",
                **self._signed(f"answer {question['nonce']}", self._answer(question, plain(origin[0]))),
            )
            hang_up()

        with suppress(OSError):
            connection, origin = self._listener.accept()
            if len(self._callers) >= _MOST_CALLERS:
                self._callers.pop().close()
            self._callers.add(link := self.link(connection, "question", reply, hang_up))
            cancel = self.loop.after(_CALLERS_TIME, hang_up)


class _Call:
    def __init__(
        self,
        post: Post,
        address: Address,
        letter: Message,
        nonce: str,
        timeout: float,
        done: Callable[[Answer], None],
    ) -> None:
        self._post, self._loop, self._done = post, post.loop, done
        self._letter, self._nonce = letter, nonce
        # The first IPv4 address, since a host that has both may be reachable by only that one.
        family, _, _, _, target = min(socket.getaddrinfo(*address, type=socket.SOCK_STREAM))
        self._socket = socket.socket(family)
        self._link: Connection | None = None
        self._socket.setblocking(False)
        self._cancel = self._loop.after(timeout, lambda: self._end("silent"))
        if (code := self._socket.connect_ex(target)) in (0, errno.EINPROGRESS):
            self._loop.listen(self._socket.fileno(), self._send, for_writing=True)
        else:
            self._fail(code)

    def _send(self) -> None:
        self._loop.forget(self._socket.fileno())
        if code := self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            return self._fail(code)
        role = f"answer {self._nonce}"
        self._link = self._post.link(self._socket, role, self._end, lambda: self._end("silent"))
        return self._link.send("post", **self._letter)

    def _fail(self, code: int) -> None:
        self._end("dead" if code == errno.ECONNREFUSED else "silent")

    def _end(self, answer: Answer) -> None:
        self._cancel()
        if self._link:
            self._link.close()
        else:
            self._loop.forget(self._socket.fileno())
            self._socket.close()
        self._done(answer)
