"""A self-signed certificate for 127.0.0.1."""

import subprocess

from tests.support.needs import need_program


def self_signed(folder):
    """The paths of the certificate and of its key."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    request = [need_program("openssl"), "req", "-x509", "-nodes", "-subj", "/CN=localhost"]
    request += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
    request += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(request, check=True, capture_output=True)
    return certificate, key
