"""The file through which a program's processes report. Each event is written at once, so a crash loses none."""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_LENGTH_BYTES = 8


class EventLog:
    """Any number of processes may append. Each instance reads every event once. The folder must be private."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._read_up_to = folder, 0
        self._file = open(folder / "events", "a+b", buffering=0)  # noqa: SIM115 (it is open for as long as the log lives)

    def add(self, event: object) -> None:
        data = pickle.dumps(event)
        self._file.write(len(data).to_bytes(_LENGTH_BYTES) + data)  # in one call, so that no other comes between

    def unread(self) -> Iterator[Any]:
        while len(header := os.pread(self._file.fileno(), _LENGTH_BYTES, self._read_up_to)) == _LENGTH_BYTES:
            length = int.from_bytes(header)
            if len(data := os.pread(self._file.fileno(), length, self._read_up_to + _LENGTH_BYTES)) < length:
                return  # it is still being written
            self._read_up_to += _LENGTH_BYTES + length
            yield pickle.loads(data)

    def __del__(self) -> None:
        self._file.close()
