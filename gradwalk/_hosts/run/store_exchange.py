"""Pass reports to rank 0 from ranks that share no folder with it, through their group's store.

A collective could hang. Nothing here waits for another rank.
"""

from __future__ import annotations

import dataclasses
import json
import zlib
from collections.abc import Iterable
from typing import Any

from gradwalk._hosts.run.folder import RunFolder, Status, status_from

#: torch's TCP store drops the connection at a value of 8 MiB.
_CHUNK = 1 << 20


class StoreExchange:
    """The keys hold `attempt`, since the store outlives a restart of the ranks by torchrun."""

    def __init__(self, store: Any, attempt: int, folder: RunFolder) -> None:
        self._store, self._prefix, self._folder = store, f"gradwalk/{attempt}", folder
        self._received: dict[int, str] = {}

    def send(self, status: Status) -> None:
        text = self._folder.text(status.content) if status.content else None
        own = dataclasses.asdict(dataclasses.replace(status, crash=None))
        data = zlib.compress(json.dumps({"status": own, "text": text}).encode())
        message = f"{self._prefix}/{status.rank}/{status.name}-{zlib.crc32(data)}"
        starts = range(0, len(data), _CHUNK)
        for number, start in enumerate(starts):
            self._store.set(f"{message}/{number}", data[start : start + _CHUNK])
        self._store.set(f"{self._prefix}/{status.rank}", f"{message} {len(starts)}")

    def receive(self, ranks: Iterable[int]) -> bool:
        """Put what these ranks have sent into the folder. Returns whether any of it was new."""
        is_news = False
        for rank in ranks:
            key = f"{self._prefix}/{rank}"
            if not self._store.check([key]):
                continue
            message, count = self._store.get(key).decode().split()
            chunks = [f"{message}/{number}" for number in range(int(count))]
            if self._received.get(rank) == message or not self._store.check(chunks):
                continue
            sent = json.loads(zlib.decompress(b"".join(map(self._store.get, chunks))))
            if sent["text"]:
                self._folder.put_text(sent["text"])
            status = status_from(json.dumps(sent["status"]))
            self._folder.put_status(dataclasses.replace(status, pid=0, is_passed_on=False))
            self._received[rank], is_news = message, True
            for chunk in chunks:
                self._store.delete_key(chunk)
        return is_news

    def is_first_to_crash(self) -> bool:
        return bool(self._store.add(f"{self._prefix}/crashes", 1) == 1)
