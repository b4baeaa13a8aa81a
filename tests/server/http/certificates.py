"""A private CA, for servers and clients on loopback."""

import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM


class Authority:
    def __init__(self, folder):
        self._folder, self._key = folder, ec.generate_private_key(ec.SECP256R1())
        self.path = folder / "ca.pem"
        usage = x509.KeyUsage(*[False] * 5, True, True, False, False)  # signs certificates and CRLs
        self.path.write_bytes(self._sign("CA", self._key, x509.BasicConstraints(True, 0), usage))

    def issue(self, name, passphrase=None):
        """Write NAME.crt, NAME.key, and both as NAME.pem. Return those paths."""
        key = ec.generate_private_key(ec.SECP256R1())
        address = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
        lock = passphrase and serialization.BestAvailableEncryption(passphrase)
        parts = [
            self._sign(name, key, address),
            key.private_bytes(
                PEM, serialization.PrivateFormat.PKCS8, lock or serialization.NoEncryption()
            ),
        ]
        paths = [self._folder / f"{name}.{suffix}" for suffix in ("crt", "key", "pem")]
        for path, data in zip(paths, [*parts, b"".join(parts)], strict=True):
            path.write_bytes(data)
        return paths

    def client_context(self, name=None):
        context = ssl.create_default_context(cafile=self.path)
        if name:
            context.load_cert_chain(self.issue(name)[2])
        return context

    def _sign(self, name, key, *extensions):
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string("CN=CA"),
            subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(days=1),
            not_valid_after=now + timedelta(days=1),
        )
        for extension in (
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(self._key, hashes.SHA256()).public_bytes(PEM)
