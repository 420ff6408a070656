"""TLS settings, read and checked once at start."""

import ssl
from dataclasses import dataclass
from pathlib import Path

import grpc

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

    def server_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        files = ", ".join(str(file) for file in (self.cert, self.key, self.ca) if file)
        try:
            if self.cert:
                context.load_cert_chain(self.cert, self.key, password="")
            if self.ca:
                context.load_verify_locations(self.ca)
                context.verify_mode = ssl.CERT_REQUIRED
        except OSError as error:
            raise SetupError(f"cannot use {files} for TLS ({error}): give unencrypted PEM files") from error
        return context

    def server_credentials(self) -> grpc.ServerCredentials:
        pair = (_read(self.key) or b"", _read(self.cert) or b"")
        return grpc.ssl_server_credentials([pair], _read(self.ca), require_client_auth=bool(self.ca))

    def channel_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(_read(self.ca), _read(self.key), _read(self.cert))


def _read(file: File) -> bytes | None:
    return Path(file).read_bytes() if file else None
