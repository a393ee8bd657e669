"""How the processes of one `gradwalk run` pass their logs on, without waiting for each other.

A collective could hang. Nothing here waits for another rank.
"""

from __future__ import annotations

import base64
import dataclasses
import enum
import hashlib
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gradwalk._hosts.options import Options
from gradwalk._walk.temporary import temporary_folder


class State(str, enum.Enum):
    """How far a process has got with its reporting."""

    BEGUN = "begun"  # it has not reported yet
    ONGOING = "ongoing"  # it has reported on the steps so far
    ENDED = "ended"


@dataclasses.dataclass
class Status:
    """What one process tells the others about itself.

    Its log may be large, so `log` holds only the keys of the parts, for `RunFolder.get`.
    """

    name: str
    pid: int
    began: float
    rank: int = 0
    size: int = 1
    attempt: int = 0  # how often torchrun has restarted the ranks
    state: State = State.BEGUN
    log: list[str] = dataclasses.field(default_factory=list)
    fault: str = ""  # the fault, if any, that kept gradwalk from watching it at all
    record_problem: str = ""  # why it has not written the record that was asked for
    has_died: bool = False
    is_passed_on: bool = False  # a rank under another `gradwalk run` will show it


class RunFolder:
    """The temporary folder that the processes of a run share on one machine.

    It holds the options, each process's status and log, and the claims and marks by which the
    processes avoid doing or saying the same thing twice.
    """

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self._settings = (self.path / "options.json").read_bytes()
        stored = json.loads(self._settings)
        self.options, self._root = Options(**stored["options"]), stored["root"]

    @classmethod
    def create(cls, options: Options) -> RunFolder:
        """Make the folder for a new run, with this process as its root."""
        path = tempfile.mkdtemp(prefix="gradwalk-run-", dir=temporary_folder())
        stored = {"options": dataclasses.asdict(options), "flags": options.as_flags()}
        Path(path, "options.json").write_text(json.dumps(stored | {"root": os.getpid()}), "utf-8")
        return cls(path)

    def _restore(self) -> None:
        """Make the folder again, if the program has emptied its scratch space."""
        is_root = self._root == os.getpid()
        if (self.path / "options.json").exists() or not (is_root or is_running(self._root)):
            return
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        (self.path / "options.json").write_bytes(self._settings)
        if not is_root or os.times().children_user:
            fault = (
                "The program deleted gradwalk's folder in TMPDIR, with the reports of any "
                "processes that had ended. Give the program a scratch folder of its own."
            )
            self.put_status(Status("lost", 0, 0, state=State.ENDED, fault=fault))

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def put_status(self, status: Status) -> None:
        """Write a process's status, in the place of its earlier one."""
        self._write(f"{status.name}.status", json.dumps(dataclasses.asdict(status)).encode())

    def statuses(self) -> list[Status]:
        """Return the statuses, oldest first, without those of ranks from before a restart."""
        found = [status_from(file.read_text("utf-8")) for file in self.path.glob("*.status")]
        latest = max((status.attempt for status in found), default=0)
        current = (status for status in found if status.attempt == latest or status.size == 1)
        return sorted(current, key=lambda status: status.began)

    def put(self, data: bytes) -> str:
        """Store the data under its hash, and return that key.

        Ranks mostly log the same, which is then stored and read only once.
        """
        key = _digest(data)
        if not (self.path / key).exists():
            self._write(key, data)
        return key

    def get(self, key: str) -> bytes:
        """Return the data that `put` has stored under this key."""
        return (self.path / key).read_bytes()

    def claim(self, what: str) -> bool:
        """Return True only to the first caller in the run, which should then do or say `what`."""
        self._restore()
        try:
            (self.path / f"{_digest(what)}.claim").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def has_mark(self, name: str) -> bool:
        """Return whether any process has set the mark of this name."""
        return (self.path / f"{name}.mark").exists()

    def swap_mark(self, name: str, what: str) -> bool:
        """Record `what` as the last thing said or written under `name`.

        Return whether it is new there. If several processes bring the same news, only one gets
        True.
        """
        file, digest = self.path / f"{name}.mark", _digest(what)
        before = file.read_text("utf-8") if file.exists() else ""
        # Two ranks may get here together, with the same news.
        if before.partition(" ")[0] == digest or not self.claim(f"{name} {before} {digest}"):
            return False
        self._write(file.name, f"{digest} {_digest(before)}".encode())
        return True

    def _write(self, name: str, data: bytes) -> None:
        """Write a file atomically, so that no other process reads half of it."""
        self._restore()
        private = self.path / f"{os.getpid()}.part"
        private.write_bytes(data)
        private.replace(self.path / name)


def is_running(pid: int) -> bool:
    """Return whether this is another process of this machine, which has not ended."""
    if pid in (0, os.getpid()):
        return False
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def status_from(text: str) -> Status:
    """Parse a Status from its JSON."""
    fields = json.loads(text)
    return Status(**fields | {"state": State(fields["state"])})


def _digest(data: str | bytes) -> str:
    encoded = data.encode("utf-8", "backslashreplace") if isinstance(data, str) else data
    return hashlib.sha256(encoded).hexdigest()[:32]


#: torch's TCP store drops the connection at a value of 8 MiB.
_CHUNK = 1 << 20
_STARTS = "gradwalk/starts"


class StoreExchange:
    """The channel by which ranks on other machines reach rank 0, through torch's store.

    No step waits for more than a few requests. The store outlives a restart by torchrun, so the
    keys hold a count of rank 0's starts. The store is passed to each call, since a reference to it
    would keep rank 0's server open.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._received: dict[int, str] = {}
        self._sent: tuple[set[str], set[str]] = set(), set()  # the keys of its last two messages

    def listen(self, store: Any) -> None:
        """Announce, on rank 0, that it will report for all the ranks.

        A rank 0 that runs no backward pass never calls this.
        """
        store.add(_STARTS, 1)

    def has_listener(self, store: Any) -> bool:
        """Return whether rank 0 has announced that it will report for all the ranks."""
        return bool(store.add(_STARTS, 0))

    def _prefix(self, store: Any) -> str:
        """Return the prefix of the keys for rank 0's latest start."""
        return f"gradwalk/{max(1, store.add(_STARTS, 0))}"

    def send(self, store: Any, status: Status) -> None:
        """Put the status and its log into the store, compressed and in chunks."""
        parts = [
            json.dumps(dataclasses.asdict(status)).encode(),
            *map(self._folder.get, status.log),
        ]
        data = zlib.compress(b" ".join(map(base64.b64encode, parts)))
        key = f"{self._prefix(store)}/{status.rank}"
        message = f"{key}/{status.name}-{zlib.crc32(data)}"
        chunks = {
            f"{message}/{number}": data[start : start + _CHUNK]
            for number, start in enumerate(range(0, len(data), _CHUNK))
        }
        for name, chunk in chunks.items():
            store.set(name, chunk)
        store.set(key, f"{message} {len(chunks)}")
        # Delete the older chunks. The previous message stays, since rank 0 may be reading it.
        for name in self._sent[0] - self._sent[1] - chunks.keys():
            store.delete_key(name)
        self._sent = self._sent[1], set(chunks)

    def receive(self, store: Any, ranks: Iterable[int], attempt: int) -> bool:
        """Copy what these ranks have sent into the folder, and return whether any was new."""
        is_news, prefix = False, self._prefix(store)
        for rank in ranks:
            key = f"{prefix}/{rank}"
            if not store.check([key]):
                continue
            message, count = store.get(key).decode().split()
            chunks = [f"{message}/{number}" for number in range(int(count))]
            if self._received.get(rank) == message or not store.check(chunks):
                continue
            data = zlib.decompress(b"".join(map(store.get, chunks)))
            text, *parts = map(base64.b64decode, data.split())
            status = status_from(text.decode())
            status.log = list(map(self._folder.put, parts))
            # Each machine's agent counts the restarts by itself.
            own = dataclasses.replace(status, pid=0, is_passed_on=False, attempt=attempt)
            self._folder.put_status(own)
            self._received[rank], is_news = message, True
        return is_news

    def is_first_to_crash(self, store: Any) -> bool:
        """Count this rank's crash, and return whether it is the first among all the ranks."""
        return bool(store.add(f"{self._prefix(store)}/crashes", 1) == 1)

    def has_crashed(self, store: Any) -> bool:
        """Return whether some rank has crashed, and so has shown its diagnosis."""
        return bool(store.check([f"{self._prefix(store)}/crashes"]))
