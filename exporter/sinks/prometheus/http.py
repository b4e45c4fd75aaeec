"""The HTTP endpoint, for one thread that never waits on a client.

prometheus-client's own server gives each connection a thread and no time limit. Here the handler only ever sees
a request that has arrived whole, and writes into memory.
"""

import io
import re
import selectors
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from email.message import Message
from functools import cache
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qs, urlencode

from ...runtime import host_network

MAX_CONNECTIONS = 128
MAX_REQUEST_BYTES = 16_384
CONNECTION_SECONDS = 10.0

Routes = Mapping[str, tuple[str, Callable[[], bytes]]]  # the content type and the body, by path
OnAnswer = Callable[[str, str, Message], None]  # is given the path, the client's address and the request's headers


class _BufferedRequest(BaseHTTPRequestHandler):
    """One request and its response."""

    def __init__(self, routes: Routes, request: bytes) -> None:
        self._routes, self.response = routes, io.BytesIO()
        self.answered: str | None = None  # the path
        self.rfile, self.wfile = io.BytesIO(request), self.response
        self.handle_one_request()

    def do_GET(self) -> None:
        path = self.path.partition("?")[0].rstrip("/") or "/metrics"
        if (route := self._routes.get(path)) is None:
            self.send_error(404, "Metrics are at /metrics")
            return
        (pod, *_) = parse_qs(self.path.partition("?")[2]).get("pod", [host_network.own_uid()])
        if pod != host_network.own_uid():
            self._pass_on(path, pod)
            return
        content_type, body = route[0], route[1]()
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
        self.answered = path

    def _pass_on(self, path: str, pod: str) -> None:
        """A scrape of another pod on the host's network, whose first port this one holds."""
        asked = re.fullmatch(r"([\w.:\[\]-]+):([0-9]{1,5})", self.headers.get("Host", ""), re.ASCII)
        ports = host_network.ports_of(pod)
        if asked is None or not ports or int(asked[2]) != ports[0]:
            self.send_error(404, "This is another pod")
            return
        self.send_response(307)
        self.send_header("Location", f"http://{asked[1]}:{ports[1]}{path}?{urlencode({'pod': pod})}")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        """A scrape is not news."""


@dataclass
class _Client:
    """One open connection."""

    address: str
    deadline: float
    request: bytes = b""
    unsent: bytes = b""


class Endpoint:
    """An HTTP server that its owner's selector drives."""

    def __init__(self, selector: selectors.BaseSelector, routes: Routes, on_answer: OnAnswer | None = None) -> None:
        self._selector, self._routes, self._on_answer = selector, routes, on_answer
        self._listeners: list[socket.socket] = []
        self._clients: dict[socket.socket, _Client] = {}
        self._asking: list[socket.socket] = []

    @property
    def sockets(self) -> list[socket.socket]:
        return [*self._listeners, *self._clients]

    def listen(self, address: str, port: int) -> int:
        """Returns the port, which the system picks if it was 0. Raises OSError."""
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        both = address == "::" and socket.has_dualstack_ipv6()
        listener = socket.create_server((address, port), family=family, backlog=MAX_CONNECTIONS, dualstack_ipv6=both)
        listener.setblocking(False)
        self._listeners.append(listener)
        self._selector.register(listener, selectors.EVENT_READ, self._accept)
        return int(listener.getsockname()[1])

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(MAX_CONNECTIONS):
            try:
                connection, peer = listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            if len(self._clients) >= MAX_CONNECTIONS:
                self._drop(next(iter(self._clients)))
            connection.setblocking(False)
            self._clients[connection] = _Client(peer[0], time.monotonic() + CONNECTION_SECONDS)
            self._selector.register(connection, selectors.EVENT_READ, self._advance)
            self._advance(connection)

    def _advance(self, connection: socket.socket) -> None:
        if (client := self._clients.get(connection)) is None:
            return
        try:
            if client.unsent:
                client.unsent = client.unsent[connection.send(client.unsent, getattr(socket, "MSG_NOSIGNAL", 0)) :]
                finished = not client.unsent
            else:
                received = connection.recv(MAX_REQUEST_BYTES)
                client.request += received
                finished = not received or len(client.request) > MAX_REQUEST_BYTES
                if not finished and (b"\r\n\r\n" in client.request or b"\n\n" in client.request):
                    self._asking.append(connection)
        except BlockingIOError:
            return
        except OSError:
            finished = True
        if finished:
            self._drop(connection)

    def answer(self) -> None:
        """Answers the requests that are complete. Each page is made once for all of them."""
        asking, self._asking = self._asking, []
        routes = {path: (content_type, cache(body)) for path, (content_type, body) in self._routes.items()}
        for connection in asking:
            if client := self._clients.get(connection):
                try:
                    request = _BufferedRequest(routes, client.request)
                except Exception:
                    self._drop(connection)
                    raise
                client.unsent = request.response.getvalue()
                self._selector.modify(connection, selectors.EVENT_WRITE, self._advance)
                self._advance(connection)
                if request.answered and self._on_answer:
                    self._on_answer(request.answered, client.address, request.headers)

    def drop_slow_clients(self) -> None:
        for connection, client in list(self._clients.items()):
            if client.deadline < time.monotonic():
                self._drop(connection)

    def _drop(self, connection: socket.socket) -> None:
        del self._clients[connection]
        self._selector.unregister(connection)
        connection.close()

    def close(self) -> None:
        for each in self.sockets:
            self._selector.unregister(each)
            each.close()
        self._listeners, self._clients = [], {}
