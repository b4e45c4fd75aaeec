"""The channel between the processes of one user on one host, such as the ranks of a job.

It is a Linux abstract socket. That leaves nothing on disk, is freed with its owner, and reaches exactly the
processes that share the port's network. The kernel says which user is at the other end, and only our own is heard.
"""

import hashlib
import json
import os
import socket
import struct
import sys
from contextlib import suppress
from typing import Any

MAX_MESSAGE_BYTES = 120_000  # a larger buffer would be mapped and unmapped for every read
SUPPORTED = sys.platform == "linux"


def address_of(job: str, port: int) -> str:
    digest = hashlib.sha256(f"{job}\0{port}".encode(errors="replace")).hexdigest()[:32]
    return f"\0mfu-exporter/2/{os.geteuid()}/{digest}"


def _peer(connection: socket.socket) -> tuple[int, int]:
    pid, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, user


def is_own(connection: socket.socket) -> bool:
    return _peer(connection)[1] == os.geteuid()


def pid_of_peer(connection: socket.socket) -> int:
    return _peer(connection)[0]


def _open(address: str, leading: bool) -> socket.socket | None:
    channel = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    channel.setblocking(False)
    try:
        if leading:
            channel.bind(address)
            channel.listen(256)
        else:
            channel.connect(address)
    except OSError:
        channel.close()
        return None
    return channel


def lead(address: str) -> socket.socket | None:
    """The listening end, unless another process has it."""
    return _open(address, leading=True)


def follow(address: str) -> socket.socket | None:
    """A connection to the leader, if there is one. Raises PermissionError if it is another user's."""
    channel = _open(address, leading=False)
    if channel is not None and not is_own(channel):
        channel.close()
        raise PermissionError("another user holds the socket that the ranks share")
    return channel


def send(message: Any, *channels: socket.socket) -> None:
    """Each message is a whole state, so one that a stuck peer has no room for is simply dropped."""
    encoded = json.dumps(message).encode()
    for channel in channels:
        with suppress(OSError):
            channel.send(encoded, socket.MSG_NOSIGNAL)


def receive(channel: socket.socket) -> tuple[bytes | None, bool]:
    """The newest message, still encoded, and whether the peer has gone."""
    newest = None
    while True:
        try:
            message = channel.recv(MAX_MESSAGE_BYTES)
        except BlockingIOError:
            return newest, False
        except ConnectionResetError:
            continue  # It left ours unread. What it sent before that is still to come.
        except OSError:
            return newest, True
        if not message:
            return newest, True
        newest = message
