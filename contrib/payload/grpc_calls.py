"""In the payload, this is the private module `grpc`: the part of grpcio's API that the OTLP exporter calls, over h2.

grpcio cannot be given a private name, and is built for each Python. Each call here has a connection of its own, so
there is no thread, and nothing for a forked loader to keep.
"""

import base64
import enum
import gzip
import socket
import ssl
import struct
import tempfile
import time
from urllib.parse import unquote, urlsplit

from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import ResponseReceived, StreamEnded, StreamReset, TrailersReceived
from h2.exceptions import H2Error

ChannelCredentials = ssl.SSLContext
Compression = enum.IntEnum("Compression", "NoCompression Deflate Gzip", start=0)
StatusCode = enum.Enum(
    "StatusCode",
    "OK CANCELLED UNKNOWN INVALID_ARGUMENT DEADLINE_EXCEEDED NOT_FOUND ALREADY_EXISTS PERMISSION_DENIED "
    "RESOURCE_EXHAUSTED FAILED_PRECONDITION ABORTED OUT_OF_RANGE UNIMPLEMENTED INTERNAL UNAVAILABLE DATA_LOSS "
    "UNAUTHENTICATED",
    start=0,
)
_STATUSES = {str(each.value): each for each in StatusCode}
_STREAM = 1


class RpcError(Exception):
    def __init__(self, code, details, trailers=()):
        super().__init__(code, details)
        self._trailers = dict(trailers)

    def code(self):
        return self.args[0]

    def details(self):
        return self.args[1]

    def trailing_metadata(self):
        binary = {name: value for name, value in self._trailers.items() if name.endswith("-bin")}
        return {name: base64.b64decode(value + "==") for name, value in binary.items()}


def ssl_channel_credentials(root_certificates=None, private_key=None, certificate_chain=None):
    context = ssl.create_default_context(cadata=root_certificates and root_certificates.decode("ascii", "ignore"))
    context.set_alpn_protocols(["h2"])
    if private_key and certificate_chain:
        with tempfile.NamedTemporaryFile(buffering=0) as file:  # ssl takes them in no other way
            file.write(private_key + b"\n" + certificate_chain)
            context.load_cert_chain(file.name)
    return context


class _Channel:
    def __init__(self, target, credentials=None, compression=None, options=()):
        self._target, self._tls, self._gzips = target, credentials, compression == Compression.Gzip

    def unary_unary(self, path, request_serializer, **_):
        def call(request, metadata, timeout):
            body = request_serializer(request)
            body = gzip.compress(body) if self._gzips else body
            try:
                answer = self._post(path, metadata, struct.pack(">?I", self._gzips, len(body)) + body, timeout)
            except TimeoutError as error:
                raise RpcError(StatusCode.DEADLINE_EXCEEDED, str(error)) from None
            except (OSError, H2Error) as error:
                raise RpcError(StatusCode.UNAVAILABLE, str(error)) from None
            status = _STATUSES.get(answer.get("grpc-status"), StatusCode.UNKNOWN)
            if status is not StatusCode.OK:
                raise RpcError(status, unquote(answer.get("grpc-message", f"HTTP {answer.get(':status')}")), answer)

        return call

    def _connect(self, timeout):
        address = urlsplit(f"//{self._target}")
        plain = socket.create_connection((address.hostname, address.port or 443), timeout)
        return self._tls.wrap_socket(plain, server_hostname=address.hostname) if self._tls else plain

    def _post(self, path, metadata, body, timeout):
        """Returns the answer's headers and trailers."""
        deadline = None if timeout is None else time.monotonic() + timeout

        def seconds_left():
            return deadline and max(deadline - time.monotonic(), 0.001)

        headers = {":method": "POST", ":scheme": "https" if self._tls else "http", ":authority": self._target}
        headers |= {":path": path, "content-type": "application/grpc", "te": "trailers", **dict(metadata)}
        headers["grpc-encoding"] = "gzip" if self._gzips else "identity"
        http, answer = H2Connection(H2Configuration(header_encoding="latin-1")), {}
        http.initiate_connection()
        http.send_headers(_STREAM, list(headers.items()))
        with self._connect(seconds_left()) as channel:
            while True:
                while body and (window := http.local_flow_control_window(_STREAM)) > 0:
                    size = min(len(body), window, http.max_outbound_frame_size)
                    http.send_data(_STREAM, body[:size], end_stream=size == len(body))
                    body = body[size:]
                channel.settimeout(seconds_left())
                channel.sendall(http.data_to_send())
                if not (received := channel.recv(65536)):
                    raise ConnectionError("the collector closed the connection")
                for event in http.receive_data(received):
                    if isinstance(event, ResponseReceived | TrailersReceived):
                        answer.update(event.headers)
                    elif isinstance(event, StreamEnded):
                        return answer
                    elif isinstance(event, StreamReset):
                        raise ConnectionError("the collector reset the call")

    def close(self):
        pass


insecure_channel = secure_channel = _Channel
