"""The folder through which the processes of one `gradwalk run` report, without waiting."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import json
import os
import shutil
import tempfile
from pathlib import Path

from gradwalk._hosts.options import Options


class State(str, enum.Enum):
    WATCHING = "watching"  # what it has reported, if anything, is out of date
    ONGOING = "ongoing"  # it watches every step, and has reported on those so far
    RESTING = "resting"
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
    state: State = State.WATCHING
    log: list[str] = dataclasses.field(default_factory=list)
    fault: str = ""  # that kept gradwalk from watching it at all
    has_died: bool = False
    is_passed_on: bool = False  # a rank under another `gradwalk run` will show it


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path)
        stored = json.loads((self.path / "options.json").read_text("utf-8"))
        self.options = Options(**stored["options"])

    @classmethod
    def create(cls, options: Options) -> RunFolder:
        path = tempfile.mkdtemp(prefix="gradwalk-run-")
        stored = {"options": dataclasses.asdict(options), "flags": options.as_flags()}
        Path(path, "options.json").write_text(json.dumps(stored), "utf-8")
        return cls(path)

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
        private = self.path / f"{os.getpid()}.part"
        private.write_bytes(data)
        private.replace(self.path / name)


def status_from(text: str) -> Status:
    fields = json.loads(text)
    return Status(**fields | {"state": State(fields["state"])})


def _digest(data: str | bytes) -> str:
    encoded = data.encode("utf-8", "backslashreplace") if isinstance(data, str) else data
    return hashlib.sha256(encoded).hexdigest()[:32]
