"""Pass logs to rank 0 from ranks that share no folder with it, through their group's store.

A collective could hang. Nothing here waits for another rank.
"""

from __future__ import annotations

import base64
import dataclasses
import json
import zlib
from collections.abc import Iterable
from typing import Any

from gradwalk._hosts.run.folder import RunFolder, Status, status_from

#: torch's TCP store drops the connection at a value of 8 MiB.
_CHUNK = 1 << 20


class StoreExchange:
    """The keys hold `attempt`, since the store outlives a restart of the ranks by torchrun.

    It is given the store at each call. To keep that would keep rank 0's server open.
    """

    def __init__(self, attempt: int, folder: RunFolder) -> None:
        self._prefix, self._folder = f"gradwalk/{attempt}", folder
        self._received: dict[int, str] = {}

    def listen(self, store: Any) -> None:
        """Rank 0 says that it will report for all. One that runs no backward pass never does."""
        store.set(f"{self._prefix}/listening", "yes")

    def has_listener(self, store: Any) -> bool:
        return bool(store.check([f"{self._prefix}/listening"]))

    def send(self, store: Any, status: Status) -> None:
        parts = [
            json.dumps(dataclasses.asdict(status)).encode(),
            *map(self._folder.get, status.log),
        ]
        data = zlib.compress(b" ".join(map(base64.b64encode, parts)))
        message = f"{self._prefix}/{status.rank}/{status.name}-{zlib.crc32(data)}"
        starts = range(0, len(data), _CHUNK)
        for number, start in enumerate(starts):
            store.set(f"{message}/{number}", data[start : start + _CHUNK])
        store.set(f"{self._prefix}/{status.rank}", f"{message} {len(starts)}")

    def receive(self, store: Any, ranks: Iterable[int]) -> bool:
        """Put what these ranks have sent into the folder. Returns whether any of it was new."""
        is_news = False
        for rank in ranks:
            key = f"{self._prefix}/{rank}"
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
            self._folder.put_status(dataclasses.replace(status, pid=0, is_passed_on=False))
            self._received[rank], is_news = message, True
            for chunk in chunks:
                store.delete_key(chunk)
        return is_news

    def is_first_to_crash(self, store: Any) -> bool:
        return bool(store.add(f"{self._prefix}/crashes", 1) == 1)

    def has_crashed(self, store: Any) -> bool:
        """Whether some rank has, and so has shown its diagnosis."""
        return bool(store.check([f"{self._prefix}/crashes"]))
