"""The first process of a node with no shared files: it unpacks the job, runs it, and saves what would be lost.

It is uploaded as a file, so it imports nothing of glaunch's. Even a Python that is too old for glaunch must be able
to parse it and say so. Its arguments are the script and the script's own. saved_files.py reads what it saves.
"""

import hashlib
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import tarfile
import tempfile
import time
from typing import Any

PLAN, SPEC = "GLAUNCH_NODE_PLAN", "GLAUNCH_NODE_SPEC"
CODE = "/job/project/code"
"""Within the scratch folder. What the job writes up to two levels above it is saved too."""
STEPS_UP = {"code": "", "up-1": "../", "up-2": "../../"}
OF_THE_RECORD = ("profile", "artifacts")
PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# A scheduler may remove all nodes when one ends, so each waits: for the others to begin saving, then to finish.
TIMEOUTS = {"saving": 30, "files.json": 1800}
LIST_EVERY_BYTES, LIST_EVERY_SECONDS = 1 << 20, 1.0
MOST_EVENTS, MOST_RANKS = 100, 16
FIRST_NEWS, SLOWEST_NEWS = 4, 60


class Node:
    def __init__(self) -> None:
        # Taken out, so that no worker inherits them.
        self.plan, self.spec = json.loads(os.environ.pop(PLAN)), json.loads(os.environ.pop(SPEC))
        if self.plan["nodes"] == 1:  # A lone node may not be told its place.
            for name, value in (("RANK", "0"), ("WORLD_SIZE", "1"), ("MASTER_ADDR", "localhost")):
                os.environ.setdefault(name, value)
        self.rank = os.environ.get("RANK", "0")
        self.mount = self.plan["mount"]
        self.scratch = self.record = ""
        self.saver: Saver | None = None
        self.child: subprocess.Popen[bytes] | None = None
        self.stop_signal = 0

    def pass_on(self, number: int, frame: object) -> None:
        if number in PASSED_ON[:3]:
            self.stop_signal = number
        if self.child:
            self.child.send_signal(number)

    def run(self) -> int:
        if tuple(sys.version_info[:2]) < (3, 10):
            return fail(f"{sys.executable} is too old: glaunch needs Python 3.10 or newer")
        if not all(map(os.environ.get, ("RANK", "WORLD_SIZE", "MASTER_ADDR"))):
            return fail("the scheduler did not give this node RANK, WORLD_SIZE and MASTER_ADDR")
        self.scratch = tempfile.mkdtemp(prefix="glaunch-")
        command = [sys.executable, *self.unpack_runtime(), "--run-order", self.write_spec()]
        workdir = self.unpack_code() if self.plan["ships_code"] else self.plan["workdir"]
        if workdir and not os.path.isdir(workdir):
            return fail(f"this node has no folder {workdir}. Check where the job is set to start")
        if self.mount:
            self.saver = Saver(
                f"{self.mount}/node-{self.rank}", self.scratch, self.record, self.plan["own_record"]
            )
            self.saver.restore()
        if self.stop_signal:
            return 128 + self.stop_signal
        self.tell(
            {
                "format": 1,
                "state": "running",
                "attempt": 0,
                "host": os.uname().nodename,
                "updated": time.time(),
            }
        )
        self.child = subprocess.Popen(command, cwd=workdir, stdin=subprocess.DEVNULL)
        if self.stop_signal:
            self.child.send_signal(self.stop_signal)
        pause = FIRST_NEWS
        while (code := self.child.poll()) is None:
            try:
                self.child.wait(pause)
            except subprocess.TimeoutExpired:
                self.tell_measurements()
                pause = min(2 * pause, SLOWEST_NEWS)
        return code if code >= 0 else 128 - code

    def write_spec(self) -> str:
        spec = self.spec
        self.record = spec["record"] = spec["record"] or self.scratch + "/record"
        # Taken from the command, so that a copy of the job that is edited in a console does what it says.
        spec["settings"].update(script=sys.argv[1], args=sys.argv[2:])
        if self.plan["has_inputs"]:
            with open(self.mount + "/inputs.json") as file:
                spec["inputs"] = json.load(file)
        spec["cluster"] = {
            "name": self.plan["title"],
            "nodes": self.plan["nodes"],
            "node_rank": int(self.rank),
            "master_addr": os.environ["MASTER_ADDR"],
            "master_port": int(os.environ.get("MASTER_PORT") or 23456),
            "replaces_nodes": True,
            "task": None,
        }
        with open(path := self.scratch + "/spec.json", "w") as file:
            json.dump(spec, file)
        return path

    def unpack_runtime(self) -> "list[str]":
        if not self.mount:
            return ["-m", "glaunch"]
        unpack(self.mount + "/runtime.tar.gz", self.scratch + "/runtime")
        return [self.scratch + "/runtime"]

    def unpack_code(self) -> str:
        unpack(self.mount + "/code.tar.gz", self.scratch + CODE)
        os.makedirs(workdir := os.path.join(self.scratch + CODE, self.plan["workdir"]), exist_ok=True)
        return workdir

    def await_others(self) -> None:
        folders = [f"{self.mount}/node-{rank}" for rank in range(self.plan["nodes"])]
        for before, name in (("started", "saving"), ("saving", "files.json")):
            deadline = time.monotonic() + TIMEOUTS[name]
            while not self.stop_signal and time.monotonic() < deadline:
                if all(os.path.exists(f"{f}/{name}") or not os.path.exists(f"{f}/{before}") for f in folders):
                    break
                time.sleep(0.1)

    def tell(self, news: Any) -> None:
        say(f"node {self.rank} recorded {json.dumps(news)}")

    def tell_measurements(self) -> None:
        """Of many ranks, those that fit a line: first the ones that a finding names."""
        try:
            with open(f"{self.record}/nodes/{self.rank}/latest.json") as file:
                latest = json.load(file)
        except (OSError, ValueError):
            return
        blamed = {rank for finding in latest["findings"] for rank in finding["ranks"]}
        rows = sorted(latest["ranks"], key=lambda row: row["rank"] not in blamed)[:MOST_RANKS]
        self.tell({**latest, "ranks": rows})

    def tell_record(self) -> None:
        """The log is the one way home that every job has."""
        self.tell_measurements()
        for name in ("events.jsonl", "status.json"):
            try:
                with open(f"{self.record}/nodes/{self.rank}/{name}") as file:
                    for news in map(json.loads, file.readlines()[-MOST_EVENTS:]):
                        self.tell({**news, "message": news["message"][:1000]} if "message" in news else news)
            except (OSError, ValueError):
                continue

    def outcome(self) -> "dict[str, Any]":
        try:
            with open(f"{self.record}/nodes/{self.rank}/run.json") as file:
                return brief_outcome(dict(json.load(file)["outcome"]))
        except (OSError, ValueError, TypeError):
            return {}


def brief_outcome(outcome: "dict[str, Any]") -> "dict[str, Any]":
    """It must fit a line of the log."""
    if outcome["failure"] and outcome["failure"]["error"]:
        outcome["failure"]["error"] = outcome["failure"]["error"][:500]
    if outcome["cause"]:
        error = outcome["cause"]["exception"]
        outcome["cause"].update(stacks=None, exception=error and {**error, "message": error["message"][:500]})
    return {key: outcome[key] for key in ("status", "attempts", "failure", "cause")}


class Saver:
    """Each start of a node saves into a folder of its own, and lists the files as they land, in numbered lists.

    So a kill costs only the file that is being copied, and nothing that an earlier start has saved.
    """

    def __init__(self, folder: str, scratch: str, record: str, has_own_record: bool) -> None:
        self.folder, self.job, self.code, self.record = folder, scratch + "/job", scratch + CODE, record
        self.of_the_record = OF_THE_RECORD if has_own_record else ("artifacts",)
        self.listed: dict[str, Any] = {}
        self.lists = 0
        self.unchanged: dict[str, tuple[int, int]] = {}

    def restore(self) -> None:
        """Put back what earlier starts have saved, so that the job finds its checkpoints."""
        os.makedirs(self.folder, exist_ok=True)
        while os.path.exists(path := f"{self.folder}/files.{self.lists}.json"):
            self.lists += 1
            try:
                with open(path) as file:
                    self.listed.update(json.load(file)["files"])
            except ValueError:
                continue  # A kill has cut it short.
        for stale in TIMEOUTS:
            if os.path.exists(f"{self.folder}/{stale}"):
                os.unlink(f"{self.folder}/{stale}")
        self.write("started", None)
        for name, entry in self.listed.items():
            kind, _, path = name.partition("/")
            if kind in STEPS_UP:
                put_back(entry, self.folder, os.path.normpath(f"{self.code}/{STEPS_UP[kind]}{path}"))
        self.unchanged = stamps(self.job, self.code)

    def save(self) -> None:
        """The smallest first, since a node that is being stopped has little time."""
        self.write("saving", None)
        start = f"start-{self.lists}"
        landed: dict[str, Any] = {}
        listed_at = time.monotonic()
        for size, name, path in self.changes():
            if landed and (size > LIST_EVERY_BYTES or time.monotonic() - listed_at > LIST_EVERY_SECONDS):
                self.add_list(landed)
                landed, listed_at = {}, time.monotonic()
            try:
                landed[name] = {
                    **copy(path, f"{self.folder}/{start}/{name}", self.code),
                    "key": f"{start}/{name}",
                }
            except OSError as error:
                say(f"warning: cannot save {name!a}: {error.strerror}.")
        self.add_list(landed)
        self.write("files.json", self.listed)

    def changes(self) -> "list[tuple[int, str, str]]":
        found = []
        for kind in self.of_the_record:
            for path, stamp in stamps(f"{self.record}/{kind}").items():
                found.append((stamp[0], f"{kind}/{path}", f"{self.record}/{kind}/{path}"))
        for path, stamp in stamps(self.job, self.code).items():
            if self.unchanged.get(path) != stamp and path not in (".", ".."):
                above = path.split("/").count("..")
                name = (f"up-{above}/" if above else "code/") + path[3 * above :]
                found.append((stamp[0], name, os.path.normpath(f"{self.code}/{path}")))
        return sorted(found)

    def add_list(self, landed: "dict[str, Any]") -> None:
        self.write(f"files.{self.lists}.json", landed)
        self.lists += 1
        self.listed.update(landed)

    def write(self, name: str, files: Any) -> None:
        with open(f"{self.folder}/{name}", "w") as file:
            json.dump({"format": 2, "files": files}, file)


def put_back(entry: "dict[str, Any]", folder: str, target: str) -> None:
    os.makedirs(target if "is_folder" in entry else os.path.dirname(target), exist_ok=True)
    if os.path.islink(target) or os.path.isfile(target):
        os.unlink(target)
    if "link" in entry:
        os.symlink(entry["link"], target)
    elif "sha256" in entry:
        shutil.copyfile(f"{folder}/{entry['key']}", target)
        os.chmod(target, entry["mode"])


def unpack(source: str, folder: str) -> None:
    with tarfile.open(source) as archive:
        # It is the user's own, and may hold links to data sources.
        archive.extraction_filter = lambda entry, path: entry
        archive.extractall(folder)


def stamps(root: str, start: str = "") -> "dict[str, tuple[int, int]]":
    """Of the files, links and empty folders under `root`, by their paths from `start`."""
    found = {}
    for parent, folders, names in os.walk(root):
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        for name in names + links if names or folders or parent == root else [""]:
            status = os.lstat(os.path.join(parent, name))
            if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR):
                # Unlike the time of the last write, this one cannot be set back.
                found[os.path.relpath(os.path.join(parent, name), start or root)] = (
                    status.st_size,
                    status.st_ctime_ns,
                )
        folders[:] = [name for name in folders if name != "__pycache__"]
    return found


def copy(source: str, target: str, code: str) -> "dict[str, Any]":
    """Written from start to end and never renamed, which is all that a mounted object store can be trusted with."""
    if os.path.islink(source):
        link = os.readlink(source)
        is_inside = link.startswith(os.path.dirname(os.path.dirname(code)) + "/")
        return {"link": os.path.relpath(link, os.path.dirname(source)) if is_inside else link}
    if os.path.isdir(source):
        return {"is_folder": True}
    os.makedirs(os.path.dirname(target), exist_ok=True)
    digest = hashlib.sha256()
    with open(source, "rb") as reader, open(target, "wb") as writer:
        for block in iter(lambda: reader.read(1 << 20), b""):
            digest.update(block)
            writer.write(block)
        return {"size": reader.tell(), "mode": os.stat(source).st_mode & 0o777, "sha256": digest.hexdigest()}


def say(message: str) -> None:
    # A worker's last line may be unfinished.
    print("\nglaunch: " + message, flush=True)


def fail(problem: str) -> int:
    say(f"error: {problem}.")
    return 125


def main() -> int:
    node = Node()
    for number in PASSED_ON:
        signal.signal(number, node.pass_on)
    say(f"node {node.rank} started at {time.time():.3f}")
    try:
        code = node.run()
    except (OSError, EOFError, ValueError, tarfile.TarError) as error:
        code = fail(f"this node could not be set up: {error}")
    ended = time.time()
    node.tell_record()
    if node.saver:
        try:
            node.saver.save()
            node.await_others()
        except OSError as error:
            say(f"warning: cannot save the job's files: {error}.")
    # Not every scheduler tells exit codes, so this line is where the job's own comes from.
    say(f"node {node.rank} exited with code {code} at {ended:.3f} {json.dumps(node.outcome())}")
    return code


if __name__ == "__main__":
    sys.exit(main())
