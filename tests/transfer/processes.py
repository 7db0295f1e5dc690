"""For the tests whose ranks are processes of their own."""

import contextlib
import os
from pathlib import Path

import pytest

from .helpers import OK

BLOCKS = [9, 3, 12, 0, 7, 20, 5, 16]

# A process takes seconds to open a GPU, so that is left out where it would add nothing.
on_host = pytest.mark.parametrize("dev", ["host"], indirect=True)


def assert_works(sender, receiver, request=99):
    sender.send(request, range(8), receiver.get("name"))
    receiver.recv(request, BLOCKS, sender.get("name"))
    assert receiver.finish(request) == sender.finish(request) == OK
    assert receiver.wrong_blocks() == []


def open_files(pid):
    """The target and flags of each descriptor."""
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # It has just been closed.
            flags = Path(f"/proc/{pid}/fdinfo/{path.name}").read_text().split()[3]
            yield os.readlink(path), int(flags, 8)
