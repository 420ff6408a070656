"""TLS settings, and the certificates of a server, which follow their files."""

import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from pdserve.runtime.text import read_bytes
from pdserve.transport.file_watch import Watched
from pdserve_engine.errors import SetupError

File = str | Path | None


@dataclass(frozen=True)
class Tls:
    """PEM files. On a server, `ca` makes a client certificate required; on a client, it replaces the system's roots."""

    cert: File = None
    key: File = None
    ca: File = None
    server_name: str | None = None
    """On a client: the name to expect in the server's certificate, if not the one that was dialled."""

    def __post_init__(self) -> None:
        if bool(self.cert) != bool(self.key):
            raise SetupError("a TLS certificate and its key go together: give both")
        self.server_context()

    @property
    def files(self) -> list[Path]:
        return [Path(file) for file in (self.cert, self.key, self.ca) if file]

    def server_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            if self.cert:
                context.load_cert_chain(self.cert, self.key, password="")
            if self.ca:
                context.load_verify_locations(self.ca)
                context.verify_mode = ssl.CERT_REQUIRED
        except OSError as error:
            files = ", ".join(map(str, self.files))
            raise SetupError(f"cannot use {files} for TLS ({error}): give unencrypted PEM files") from error
        return context

    def channel_credentials(self) -> grpc.ChannelCredentials:
        self.server_context()  # gRPC would take any bytes, and fail at each handshake.
        return grpc.ssl_channel_credentials(_read(self.ca), _read(self.key), _read(self.cert))


def client_context(tls: Tls) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=tls.ca)
    if tls.cert:
        context.load_cert_chain(tls.cert, tls.key)
    return context


class Certificates:
    """A server's certificate and authorities. Each handshake gets the newest usable ones; open connections stay."""

    def __init__(self, tls: Tls) -> None:
        self._tls = tls
        self._watched = Watched("certificates", tls.files, self._load)
        self.follow = self._watched.follow
        self._given = self._watched.value[1]
        self.grpc_credentials = grpc.dynamic_ssl_server_credentials(self._given, self._changed, bool(tls.ca))

    def _load(self) -> tuple[ssl.SSLContext, grpc.ServerCertificateConfiguration]:
        tls, context = self._tls, self._tls.server_context()
        key_and_chain = (_read(tls.key) or b"", _read(tls.cert) or b"")
        return context, grpc.ssl_server_certificate_configuration([key_and_chain], _read(tls.ca))

    def _changed(self) -> Any:
        """The new certificates, or None if they have not changed. gRPC asks before each handshake."""
        before, self._given = self._given, self._watched.value[1]
        return None if self._given is before else self._given

    def http_context(self) -> ssl.SSLContext:
        def use_newest(connection: Any, *_: object) -> None:
            connection.context = self._watched.value[0]

        context = self._tls.server_context()
        # OpenSSL calls it in every handshake, whether or not the caller names a server.
        context.sni_callback = use_newest
        if self._tls.ca:
            # A resumed session is not checked again, so it would outlast its authority's removal.
            context.num_tickets = 0
            context.options |= ssl.OP_NO_TICKET
        return context


def _read(file: File) -> bytes | None:
    return read_bytes(file) if file else None
