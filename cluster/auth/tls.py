"""Certificates for a cluster's machines.

The authority's key is derived from the token. So each machine that has the token issues its own
certificate, and nothing else has to be carried to it.
"""

import hashlib
from datetime import UTC, datetime
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

# A board without a clock battery wakes up in 1970.
VALIDITY = datetime(1960, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
CURVE = ec.SECP256R1()
PEM = serialization.Encoding.PEM


def issue(token: str, ip: str, folder: Path) -> dict[str, str]:
    """Writes this machine's files, and gives Ray's settings for them."""
    seed = hashlib.sha256(f"shoal authority 1 {token}".encode()).digest()
    signer = ec.derive_private_key(int.from_bytes(seed[:31]), CURVE)  # below the curve's order
    key = ec.generate_private_key(CURVE)
    hosts = [x509.DNSName("localhost"), *(x509.IPAddress(ip_address(a)) for a in {ip, "127.0.0.1"})]
    files = {
        "RAY_TLS_CA_CERT": _signed("shoal", signer, x509.BasicConstraints(True, 0), signer),
        "RAY_TLS_SERVER_CERT": _signed(ip, key, x509.SubjectAlternativeName(hosts), signer),
        "RAY_TLS_SERVER_KEY": key.private_bytes(
            PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ),
    }
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return {name: str(folder / name) for name in files}


def _signed(
    subject: str,
    key: ec.EllipticCurvePrivateKey,
    extension: x509.ExtensionType,
    signer: ec.EllipticCurvePrivateKey,
) -> bytes:
    draft = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string("CN=shoal"),
        subject_name=x509.Name.from_rfc4514_string(f"CN={subject}"),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=VALIDITY[0],
        not_valid_after=VALIDITY[1],
    )
    return draft.add_extension(extension, True).sign(signer, hashes.SHA256()).public_bytes(PEM)
