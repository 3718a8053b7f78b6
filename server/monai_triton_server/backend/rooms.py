"""Memory that a pipeline shares with a stand-in backend, so that scores cross without a copy.

A room is an anonymous file of the pipeline's, whose address goes with each call of the network. The
stand-in writes a note at its start, and the scores behind that. NVIDIA's backends ignore the address.
"""

import contextlib
import ctypes
import json
import math
import mmap
import os
import re
import secrets
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

ROOM = "room"  # the parameter of a call that holds the address
NAME_PREFIX = "monai-triton-scores-"
_ADDRESS = re.compile(r"([0-9]{1,10}):([0-9]{1,10}):([0-9a-f]{32})")  # process, descriptor, secret
_MFD_CLOEXEC = 1
_NOTE_BYTES = mmap.PAGESIZE
# Only the pages that are written take memory, so a room may as well suit larger calls.
_LEAST_VALUES = 2**26


class Note(NamedTuple):
    """What a stand-in says of a call, since Triton 24.10 has no parameters in a response."""

    form: str
    shape: list[int] | None  # of the scores in the room; None if they are in the response


class PipelineRoom:
    """A room as its pipeline has it."""

    def __init__(self, values: int) -> None:
        secret, self.values = secrets.token_hex(16), max(values, _LEAST_VALUES)
        self._file = _anonymous_file(NAME_PREFIX + secret)
        weakref.finalize(self, os.close, self._file)
        os.ftruncate(self._file, _NOTE_BYTES + 4 * self.values)
        self._memory = mmap.mmap(self._file, 0)
        self._lent: weakref.ref[object] | None = None
        self.address = f"{Path('/proc/self').readlink()}:{self._file}:{secret}"

    @property
    def is_lent(self) -> bool:
        """Whether any tensor still lies in the room."""
        return self._lent is not None and self._lent() is not None

    def clear_note(self) -> None:
        """Erase the note, so that it cannot be taken for the next call's."""
        self._memory[0] = 0

    def note(self) -> Note | None:
        """Return the note of the last call, if its backend wrote one."""
        text = self._memory[: self._memory.find(b"\0", 0, _NOTE_BYTES)]
        return Note(*json.loads(text)) if text else None

    def lend(self, shape: list[int]) -> torch.Tensor:
        """Return the scores. The room is lent until that tensor and all its views are gone."""
        array = np.frombuffer(self._memory, np.float32, math.prod(shape), _NOTE_BYTES)
        self._lent = weakref.ref(array)
        return torch.from_numpy(array).view(shape)

    def empty(self) -> None:
        """Hand the memory back, even while a stand-in has it mapped."""
        self._memory.madvise(mmap.MADV_REMOVE)


class PipelineRooms:
    """The rooms of one instance of a pipeline. One is enough, unless scores outlive the next call."""

    def __init__(self) -> None:
        self._rooms: list[PipelineRoom] = []

    def vacant(self, values: int) -> PipelineRoom:
        """Return a room for so many scores, with no note and no tensor in it."""
        room = next((r for r in self._rooms if r.values >= values and not r.is_lent), None)
        if room is None:
            self.release()
            self._rooms.append(room := PipelineRoom(values))
        room.clear_note()
        return room

    def release(self) -> None:
        """Give up all rooms that are not lent."""
        for room in [room for room in self._rooms if not room.is_lent]:
            room.empty()
            self._rooms.remove(room)


class MappedRoom:
    """A room as a stand-in has it."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self.values = torch.frombuffer(memory, dtype=torch.float32, offset=_NOTE_BYTES)

    def take(self, scores: torch.Tensor) -> bool:
        """Put scores in the room, unless the network has written them there. False if they do not suit."""
        if scores.dtype != torch.float32 or scores.numel() > len(self.values):
            return False
        place = self.values[: scores.numel()].view(scores.shape)
        if not (scores.data_ptr() == place.data_ptr() and scores.is_contiguous()):
            inside = 0 <= scores.data_ptr() - place.data_ptr() < self.values.nbytes
            place.copy_(scores.clone() if inside else scores)
        return True

    def write(self, note: Note) -> None:
        """Leave a note for the pipeline."""
        text = json.dumps(note).encode() + b"\0"
        self._memory[: len(text)] = text


class MappedRooms:
    """The rooms that a stand-in has mapped. They stay so, since a new mapping costs page faults."""

    def __init__(self) -> None:
        self._rooms: dict[str, MappedRoom] = {}

    def find(self, address: object) -> MappedRoom | None:
        """Return the room at an address, which any client may have sent, or None if there is none."""
        if not isinstance(address, str) or not (link := _link(address)):
            return None
        if address not in self._rooms:
            self._rooms = {known: room for known, room in self._rooms.items() if _link(known)}
            with contextlib.suppress(OSError), link.open("r+b", 0) as file:
                # The descriptor may have become another file's since it was checked.
                if Path(f"/proc/self/fd/{file.fileno()}").readlink() == _target(address):
                    self._rooms[address] = MappedRoom(mmap.mmap(file.fileno(), 0))
        return self._rooms.get(address)

    def release(self) -> None:
        """Unmap all rooms."""
        self._rooms.clear()


def _anonymous_file(name: str) -> int:
    """Call libc itself, since conda's Python, which monai.tar.gz holds, has no `os.memfd_create`."""
    file: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if file < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return file


def _link(address: str) -> Path | None:
    """Return the link to a room, if a model of this very server has it open under that secret."""
    if match := _ADDRESS.fullmatch(address):
        link = Path("/proc", match[1], "fd", match[2])
        with contextlib.suppress(OSError):
            if link.readlink() == _target(address) and _parent(match[1]) == _parent("self"):
                return link
    return None


def _target(address: str) -> Path:
    return Path(f"/memfd:{NAME_PREFIX}{address.rpartition(':')[2]} (deleted)")


def _parent(process: str) -> bytes:
    return Path("/proc", process, "stat").read_bytes().rpartition(b") ")[2].split()[1]
