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


class State(str, enum.Enum):
    BEGUN = "begun"  # it has not reported yet
    ONGOING = "ongoing"  # it has reported on the steps so far
    ENDED = "ended"


@dataclasses.dataclass
class Status:
    """What one process has to say. Its log may be large, and is given by the keys of its parts."""

    name: str
    pid: int
    began: float
    rank: int = 0
    size: int = 1
    attempt: int = 0  # how often torchrun has restarted the ranks
    state: State = State.BEGUN
    log: list[str] = dataclasses.field(default_factory=list)
    fault: str = ""  # that kept gradwalk from watching it at all
    record_problem: str = ""  # why it has not written the record that was asked for
    has_died: bool = False
    is_passed_on: bool = False  # a rank under another `gradwalk run` will show it


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self._settings = (self.path / "options.json").read_bytes()
        stored = json.loads(self._settings)
        self.options, self._root = Options(**stored["options"]), stored["root"]

    @classmethod
    def create(cls, options: Options) -> RunFolder:
        path = tempfile.mkdtemp(prefix="gradwalk-run-")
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
        self._write(f"{status.name}.status", json.dumps(dataclasses.asdict(status)).encode())

    def statuses(self) -> list[Status]:
        """Those of the latest attempt, oldest first."""
        found = [status_from(file.read_text("utf-8")) for file in self.path.glob("*.status")]
        latest = max((status.attempt for status in found), default=0)
        current = (status for status in found if status.attempt == latest or status.size == 1)
        return sorted(current, key=lambda status: status.began)

    def put(self, data: bytes) -> str:
        """Returns its key. Ranks mostly see the same, which is then kept and read only once."""
        key = _digest(data)
        if not (self.path / key).exists():
            self._write(key, data)
        return key

    def get(self, key: str) -> bytes:
        return (self.path / key).read_bytes()

    def claim(self, what: str) -> bool:
        """True for the first process that asks, and so should do or say `what`."""
        self._restore()
        try:
            (self.path / f"{_digest(what)}.claim").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def has_mark(self, name: str) -> bool:
        return (self.path / f"{name}.mark").exists()

    def swap_mark(self, name: str, what: str) -> bool:
        """Marks `what` as the last thing said or written under a name. True if it is new there."""
        file, digest = self.path / f"{name}.mark", _digest(what)
        before = file.read_text("utf-8") if file.exists() else ""
        # Two ranks may get here together, with the same news.
        if before.partition(" ")[0] == digest or not self.claim(f"{name} {before} {digest}"):
            return False
        self._write(file.name, f"{digest} {_digest(before)}".encode())
        return True

    def _write(self, name: str, data: bytes) -> None:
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
    fields = json.loads(text)
    return Status(**fields | {"state": State(fields["state"])})


def _digest(data: str | bytes) -> str:
    encoded = data.encode("utf-8", "backslashreplace") if isinstance(data, str) else data
    return hashlib.sha256(encoded).hexdigest()[:32]


#: torch's TCP store drops the connection at a value of 8 MiB.
_CHUNK = 1 << 20
_STARTS = "gradwalk/starts"


class StoreExchange:
    """How ranks on other machines reach rank 0. No step waits for more than a few requests.

    The store outlives a restart by torchrun, so the keys hold a count of rank 0's starts. It is
    given at each call, since to keep it would keep rank 0's server open.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._received: dict[int, str] = {}
        self._sent: tuple[set[str], set[str]] = set(), set()  # the keys of its last two messages

    def listen(self, store: Any) -> None:
        """Rank 0 says that it will report for all. One that runs no backward pass never does."""
        store.add(_STARTS, 1)

    def has_listener(self, store: Any) -> bool:
        return bool(store.add(_STARTS, 0))

    def _prefix(self, store: Any) -> str:
        return f"gradwalk/{max(1, store.add(_STARTS, 0))}"

    def send(self, store: Any, status: Status) -> None:
        parts = [
            json.dumps(dataclasses.asdict(status)).encode(),
            *map(self._folder.get, status.log),
        ]
        data = zlib.compress(b" ".join(map(base64.b64encode, parts)))
        key = f"{self._prefix(store)}/{status.rank}"
        message = f"{key}/{status.name}-{zlib.crc32(data)}"
        chunks = {
            f"{message}/{n}": data[at : at + _CHUNK]
            for n, at in enumerate(range(0, len(data), _CHUNK))
        }
        for name, chunk in chunks.items():
            store.set(name, chunk)
        store.set(key, f"{message} {len(chunks)}")
        # The last but one stays, since rank 0 may be reading it.
        for name in self._sent[0] - self._sent[1] - chunks.keys():
            store.delete_key(name)
        self._sent = self._sent[1], set(chunks)

    def receive(self, store: Any, ranks: Iterable[int], attempt: int) -> bool:
        """Put what these ranks have sent into the folder. Returns whether any of it was new."""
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
        return bool(store.add(f"{self._prefix(store)}/crashes", 1) == 1)

    def has_crashed(self, store: Any) -> bool:
        """Whether some rank has, and so has shown its diagnosis."""
        return bool(store.check([f"{self._prefix(store)}/crashes"]))
