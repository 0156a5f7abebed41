"""Agreeing on a seating, with no node that must stay alive.

Any node without workers can propose one, in three rounds as in Raft: it asks for votes, has the seating accepted,
and then announces it. Two parts of a cut network never both train, for three reasons:

- each round needs more than half of the nodes that are not known to be dead;
- a node of the last seating must take part, which shows that its attempt is over;
- a silent node of the last seating is first given the time in which it stops its workers.
"""

import random
import time
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import NamedTuple

from glaunch import messages
from glaunch.errors import GlaunchError, UsageError
from glaunch.process.event_loop import EventLoop
from glaunch.rendezvous.base import Decision, NotNeededError, host_name, machine_name
from glaunch.rendezvous.connection import Message
from glaunch.rendezvous.join_wait import Wait
from glaunch.rendezvous.params import RendezvousParams
from glaunch.rendezvous.spares.pairs import fault_of_pairs
from glaunch.rendezvous.spares.post import ANSWER_TIME, Address, Answer, Post
from glaunch.rendezvous.spares.seating import Fault, Member, Seating, members_from_json, reseated
from glaunch.system.addresses import is_loopback

_BETWEEN_LOOKS, _AFTER_A_DEFEAT = 1.0, 2.0
_TURN, _LATE_SPARES = 0.05, 10.0


class NoSpareError(GlaunchError):
    """Too few nodes are fit, and none can come back."""


class Standing(NamedTuple):
    """What a node brings to the next attempt."""

    attempts: int = 0
    restarts: int = 0
    fault: Fault | None = None


class Election:
    """`health` gives `None` while the check runs, and then the problem or an empty text."""

    def __init__(
        self,
        params: RendezvousParams,
        spares: int,
        master_port: int,
        loop: EventLoop,
        health: Callable[[int], str | None],
    ) -> None:
        self._params, self._loop, self._health = params, loop, health
        self._id, self._total = params.position, params.size + spares
        self._contact = (params.rdzv.address, params.rdzv.port or 0)
        self._post = Post(
            loop, 0 if self._id else self._contact[1], f"{params.token} {params.rdzv.name}", self._answer
        )
        self._own = Member(
            params.rdzv.address, self._post.port, master_port, host_name(), time.time(), machine_name()
        )
        self.seating = Seating(0, list(range(params.size)), {}, {}, [])
        self._members = {self._id: self._own}
        self.standing = Standing()
        self.is_busy = False
        """Whether it has taken a seat, and may have workers."""
        self.modules: list[str] = []
        """What the workers import, for a spare to warm up with."""
        self.on_standing_by: Callable[[], None] = lambda: None
        self.failed_pairs: Callable[[], list[int] | None] = list
        self._term = self._used = 0
        self._promised = 0
        """The last term in which another node was told that this one has no workers."""
        self._ending: Decision | None = None
        self._quiet_until = 0.0
        self._silent_since: dict[int, float] = {}
        self._fit_at: dict[int, float] = {}
        self._obstacle = "the other nodes"

    def await_seat(self, awaits_lost_nodes: bool) -> Seating:
        self.is_busy, self._silent_since = False, {}
        self._health(self.seating.epoch)
        wait, began = self._wait(), time.monotonic()
        self._quiet_until = began + self._turn()
        while not self._is_seated():
            known, pause = self.seating, min(0.005 + wait.elapsed / 20, 0.5)
            if self._ending:
                raise NotNeededError(self._ending)
            if not self.seating.epoch and self._id:
                self._join(wait)
            elif self._stands_by(wait):
                wait, pause = self._wait(), _BETWEEN_LOOKS
            elif time.monotonic() >= self._quiet_until:
                self._propose(wait, time.monotonic() - began, awaits_lost_nodes)
            wait.until(partial(self._has_news, known), pause)
        self.is_busy, self._used = True, self.seating.epoch
        return self.seating

    @property
    def has_spare(self) -> bool:
        """For a slow node. Known on the node in seat 0, which the spares keep calling."""
        recent = time.monotonic() - 3 * _BETWEEN_LOOKS
        unfit = [node for node, entry in self.seating.evicted.items() if not entry.was_slow]
        return any(
            at > recent and node not in (*self.seating.seats, *unfit) for node, at in self._fit_at.items()
        )

    def greet_first_node(self) -> None:
        """A node 0 that is started again knows no one, and waits at the master address."""
        if 0 not in self.seating.seats:
            self._post.ask({0: self._contact}, self._question("look", seating=self.seating), lambda *_: None)

    def close(self, ending: Decision | None) -> None:
        if ending:
            answers: dict[int, Answer] = {}
            self._post.ask(
                others := self._others(), self._question("end", decision=ending), answers.__setitem__
            )
            self._loop.until(lambda: len(answers) == len(others))
        self._post.close()

    def _has_news(self, known: Seating) -> bool:
        return bool(self._ending or self._is_seated() or self.seating is not known)

    def _wait(self) -> Wait:
        params = self._params
        return Wait(
            self._loop,
            params.join_timeout,
            lambda: f"waiting for {self._obstacle}",
            params.shares_console and bool(self._id),
        )

    def _turn(self) -> float:
        """The node that decided goes first, and spares go last."""
        seats = self.seating.seats
        place = seats.index(self._id) if self._id in seats else self._total + self._id
        return 0 if not place else _TURN * min(place, 20) * random.uniform(1, 1.5)

    def _is_seated(self) -> bool:
        seating = self.seating
        is_new = seating.is_chosen and seating.epoch > self._used and seating.epoch >= self._promised
        return is_new and self._id in seating.seats and seating.members[self._id].born == self._own.born

    def _join(self, wait: Wait) -> None:
        params = self._params
        self._obstacle = f"node 0 at {params.endpoint}"
        answer = self._ask(
            {0: self._contact}, wait, "join", shape=[params.size, self._total, params.workers]
        )[0]
        if isinstance(answer, dict):
            if answer.get("refusal"):
                raise UsageError(answer["refusal"])
            self._obstacle = "the other nodes"

    def _stands_by(self, wait: Wait) -> bool:
        """Whether the job goes on without this node."""
        if not self.seating.is_chosen or self._id in self.seating.seats:
            return False
        seat = self.seating.seats[0]
        answer = self._ask(
            {seat: self._address(seat)}, wait, "look", is_fit=self._health(self.seating.epoch) == ""
        )[seat]
        if is_on := isinstance(answer, dict) and answer["is_busy"]:
            self.on_standing_by()
        return is_on

    def _propose(self, wait: Wait, waited: float, awaits_lost_nodes: bool) -> None:
        last = self.seating
        if (
            not last.epoch
            and len(self._members) < self._total
            and waited < min(_LATE_SPARES, self._params.join_timeout / 2)
        ):
            self._obstacle = (
                f"node {messages.some_of([str(n) for n in range(self._total) if n not in self._members], 8)}"
            )
            return
        term = self._term = self._term + 1
        targets = self._others()
        answers = self._ask(targets, wait, "vote", term=term)
        heard = {node: answer for node, answer in answers.items() if isinstance(answer, dict)}
        heard[self._id] = self._state() | {"is_granted": self._term == term}
        self._term = max(answer["term"] for answer in heard.values())
        if self.seating is not last or not all(
            answer["is_granted"] and answer["health"] is not None for answer in heard.values()
        ):
            self._obstacle = "the other nodes to stop their workers, and to check their health"
            return
        dead = {*last.dead, *(node for node, answer in answers.items() if answer == "dead")} - heard.keys()
        if self._is_safe(last, heard.keys(), dead) and (
            seating := self._next(last, heard, dead, awaits_lost_nodes)
        ):
            seating = seating._replace(epoch=term, dead=sorted(dead), is_chosen=False)
            voters = {node: targets[node] for node in heard if node != self._id}
            self.seating = seating
            accepted = self._ask(voters, wait, "accept", seating=seating).values()
            count = 1 + sum(isinstance(answer, dict) and answer["is_granted"] for answer in accepted)
            if self._term == term and 2 * count > self._total - len(dead):
                self.seating = seating._replace(is_chosen=True)
                self.is_busy = self._id in seating.seats
                self._ask(voters, wait, "look", chosen=term)

    def _is_safe(self, last: Seating, heard: Collection[int], dead: set[int]) -> bool:
        now, params = time.monotonic(), self._params
        silent = [node for node in last.seats if node not in heard and node not in dead] if last.epoch else []
        self._silent_since = {node: self._silent_since.get(node, now) for node in silent}
        if 2 * len(heard) <= self._total - len(dead) or (
            silent and not any(node in heard for node in last.seats)
        ):
            self._obstacle = (
                f"more nodes: {len(heard)} of {self._total} answer, and the others may be going on"
            )
            self._quiet_until = now + _AFTER_A_DEFEAT * random.uniform(1, 1.5)
            return False
        names = messages.some_of(list(map(last.name, silent)))
        self._obstacle = (
            f"{names} to stop its workers, since it does not answer" if silent else "the other nodes"
        )
        fence = params.node_timeout / 2 + params.shutdown_timeout + ANSWER_TIME
        return all(now - since >= fence for since in self._silent_since.values())

    def _next(
        self, last: Seating, heard: Mapping[int, Message], dead: set[int], awaits_lost_nodes: bool
    ) -> Seating | None:
        standings = [Standing(*answer["standing"]) for answer in heard.values()]
        # A fault counts once, and only from the attempt that has just ended.
        seated = {node: answer for node, answer in heard.items() if answer["used"] == last.epoch}
        faults = (Fault(*answer["standing"][2]) for answer in seated.values() if answer["standing"][2])
        fault = next(faults, None) or fault_of_pairs(
            last.seats, {n: one["cut_from"] for n, one in seated.items()}
        )
        unfit = dict.fromkeys(last.seats, "it was lost" if last.epoch else "it has not come")
        unfit |= {
            node: f"its health check failed: {answer['health']}"
            for node, answer in heard.items()
            if answer["health"]
        }
        # If all of its nodes have gone, no one knows whether the last attempt began.
        unseen = last.attempt + 1 if last.epoch and heard.keys().isdisjoint(last.seats) else 0
        healthy = [node for node, answer in heard.items() if not answer["health"]]
        if seating := reseated(last._replace(members=dict(self._members)), fault, healthy, unfit):
            attempt = max(*(s.attempts for s in standings), unseen)
            untold = last.story if attempt == last.attempt else ()
            return seating._replace(
                attempt=attempt, restarts=max(s.restarts for s in standings), story=(*untold, *seating.story)
            )
        gone = [
            f"{last._replace(members=self._members).name(n)}: {unfit.get(n, 'it is evicted')}"
            for n in last.seats
            if n not in healthy
        ]
        self._obstacle = f"a node, since no spare is left ({'; '.join(gone[:3]) or 'a device is faulty'})"
        if len(heard) + len(dead) == self._total and not awaits_lost_nodes:
            raise NoSpareError(f"the job lacks {self._obstacle}. Give more --spares.")
        self._quiet_until = time.monotonic() + _AFTER_A_DEFEAT
        return None

    def _others(self) -> dict[int, Address]:
        return {node: self._address(node) for node in self._members if node != self._id}

    def _address(self, node: int) -> Address:
        return self._members[node].address, self._members[node].port

    def _question(self, kind: str, **content: object) -> Message:
        known = [self.seating.epoch, self.seating.is_chosen]
        return {"kind": kind, "id": self._id, "member": self._own, "known": known, **content}

    def _ask(
        self, targets: Mapping[int, Address], wait: Wait, kind: str, **content: object
    ) -> dict[int, Answer]:
        answers: dict[int, Answer] = {}

        def take(node: int, answer: Answer) -> None:
            self._learn(answer)
            answers[node] = answer if not isinstance(answer, dict) or answer["id"] == node else "silent"
            if isinstance(own := answers[node], dict):  # It may have been started again.
                self._meet({node: Member(*own["member"])._replace(address=targets[node][0])})

        self._post.ask(targets, self._question(kind, **content), take)
        wait.until(lambda: len(answers) == len(targets))
        return answers

    def _state(self) -> Message:
        cut_from = self.failed_pairs()
        health = None if self.is_busy or cut_from is None else self._health(self.seating.epoch)
        return {
            "id": self._id,
            "term": self._term,
            "used": self._used,
            "is_busy": self.is_busy,
            "health": health,
            "cut_from": cut_from,
            "member": self._own,
            "standing": self.standing,
            "modules": self.modules,
            "is_granted": False,
        }

    def _answer(self, question: Message, origin: str) -> Message:
        kind, node = question["kind"], int(question["id"])
        if kind == "join" and (refusal := self._refusal(node, question)):
            return {**self._state(), "refusal": refusal}
        # A node on node 0's own machine is reached where node 0 is.
        address = self._own.address if not node or (is_loopback(origin) and not self._id) else origin
        if not is_loopback(origin) or not self._id:
            self._meet({node: Member(*question["member"])._replace(address=address)})
        is_granted = not self.is_busy and self._grants(question)
        if kind == "look":
            self._learn(question)
        if question.get("is_fit"):
            self._fit_at[node] = time.monotonic()
        if question.get("chosen") == self.seating.epoch:
            self.seating = self.seating._replace(is_chosen=True)
        if kind == "end" and not self.is_busy:
            self._ending = Decision(*question["decision"])
        is_ahead = [self.seating.epoch, self.seating.is_chosen] > question["known"]
        news = {"seating": self.seating} if is_ahead else {}
        latecomers = {n: own for n, own in self._members.items() if self.seating.members.get(n) != own}
        return {
            **self._state(),
            **news,
            "is_granted": is_granted,
            "members": latecomers if self.seating.epoch else {},
        }

    def _grants(self, question: Message) -> bool:
        if question["kind"] == "vote" and question["term"] > self._term and not self._is_seated():
            self._term = self._promised = question["term"]
            if question["id"] < self._id or self._id not in self.seating.seats:
                self._let_the_other_finish()
            return True
        if question["kind"] == "accept" and question["seating"][0] == self._term:
            self._learn(question)
            self._let_the_other_finish()
            return True
        return False

    def _let_the_other_finish(self) -> None:
        self._quiet_until = time.monotonic() + 1.5 * ANSWER_TIME + self._turn()

    def _refusal(self, node: int, question: Message) -> str | None:
        own = [self._params.size, self._total, self._params.workers]
        if question["shape"] != own or not 0 < node < self._total:
            return (
                f"node 0 ({host_name()}) has --nnodes {own[0]}, --spares {own[1] - own[0]} and {own[2]} workers. "
                "A spare can take any node's place, so give all nodes the same."
            )
        other, new = self._members.get(node), Member(*question["member"])
        if other and other.host != new.host and not self.seating.epoch:
            return f"two nodes claim --node-rank {node}: {other.host} and {new.host}. Give each its own."
        return None

    def _learn(self, news: Answer) -> None:
        if not isinstance(news, dict):
            return
        self.modules = max(self.modules, news.get("modules", []), key=len)
        self._meet(members_from_json(news.get("members", {})))
        if "seating" in news:
            seating = Seating.from_json(news["seating"])
            self._meet(seating.members)
            if (seating.epoch, seating.is_chosen) > (self.seating.epoch, self.seating.is_chosen):
                self.seating, self._term = seating, max(self._term, seating.epoch)

    def _meet(self, members: Mapping[int, Member]) -> None:
        """Of two launchers with one id, the later counts. A node learns its own address from the others."""
        for node, member in members.items():
            known = self._members.get(node)
            if not known or member.born > known.born or (node == self._id and member.born == known.born):
                self._members[node] = member
