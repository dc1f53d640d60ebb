"""How the gateway and a worker know each other. No pod holds a secret that opens anything but its own sandbox.

- The gateway has one certificate. Every worker pins it, both to let the gateway in and to send it the audit log.
- Each worker makes its own key, and keeps it on its volume. The gateway pins that certificate before the claim, so a
  pod that later gets the same address fails the handshake, and is sent nothing.
- A worker vouches for its certificate with its pod's UID. Until the claim no command has run there, so only the pod
  and those who may read it from Kubernetes know that.

No host name is checked, since a pinned certificate says more than a name.
"""

from __future__ import annotations

import hmac
import ssl
from datetime import UTC, datetime
from pathlib import Path

from sandbox.errors import SandboxError, SetupError
from sandbox.fleet.worker_protocol import Introduction
from sandbox.fs.files import write_atomically

_END_OF_KEY = "-----END PRIVATE KEY-----\n"


class GatewayIdentity:
    """The gateway's side of its connections to workers."""

    def __init__(self, certificate_file: str, key_file: str | None) -> None:
        self._files = certificate_file, key_file
        self.introducing = self.context_for(None)
        """It accepts any worker, so use it only to ask for an `Introduction`."""

    def context_for(self, certificate: str | None) -> ssl.SSLContext:
        """For connections to the one worker that has this certificate."""
        try:
            context = pinning(certificate)
            context.load_cert_chain(*self._files)
        except OSError as error:
            raise SetupError(f"Cannot use the certificate and key for workers: {error}. Both must be PEM.") from None
        return context


def pinning(certificate: str | None) -> ssl.SSLContext:
    """A client's context that accepts this certificate, and no authority's. With None, it accepts any."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version, context.check_hostname = ssl.TLSVersion.TLSv1_3, False
    if certificate is None:
        context.verify_mode = ssl.CERT_NONE
    else:
        context.load_verify_locations(cadata=certificate)
    return context


def certificate_of(introduction: Introduction, pod_uid: str) -> str:
    """The certificate to pin. Raises `SandboxError` if another pod answered."""
    if not hmac.compare_digest(introduction.proof.encode(), proof(introduction.certificate, pod_uid).encode()):
        raise SandboxError("Another pod answered at the address of this one. Nothing was sent to it.")
    return introduction.certificate


def proof(certificate: str, pod_uid: str) -> str:
    return hmac.digest(pod_uid.encode(), certificate.encode(), "sha256").hex()


def own_certificate(path: Path, name: str) -> str:
    """The certificate in a file that also has its key. If there is no such file, both are made."""
    if not path.exists():
        write_atomically(path, _key_and_certificate(name), durable=True)
    return path.read_text().partition(_END_OF_KEY)[2]


def _key_and_certificate(name: str) -> bytes:
    """It is valid at any time, so neither a node's wrong clock nor a sandbox's long life locks the gateway out."""
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key, subject = Ed25519PrivateKey.generate(), x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    times = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number(), *times)
    secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return secret + builder.sign(key, None).public_bytes(Encoding.PEM)
