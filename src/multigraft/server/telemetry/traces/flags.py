"""Checks `--otlp-traces-endpoint` before the model loads."""

import os
import re
from importlib import metadata

from multigraft.errors import InvalidRequestError
from multigraft.utils import checks

_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_ADDRESS = r"(\[[\w:.%]+\]|[\w.-]+)(:\d{1,5})?"
_ENDPOINTS = {  # by protocol, with an example
    "grpc": (rf"((https?|grpcs?)://)?{_ADDRESS}/?", "http://localhost:4317"),
    "http/protobuf": (rf"https?://{_ADDRESS}(/\S*)?", "http://localhost:4318/v1/traces"),
}


def read_otlp(endpoint: object) -> tuple[str, str]:
    """Return the endpoint and the protocol, which is gRPC by default, as in vLLM."""
    name = next(filter(os.environ.get, _PROTOCOL_VARIABLES), _PROTOCOL_VARIABLES[0])
    protocol = checks.choice(name, os.environ.get(name) or "grpc", _ENDPOINTS)
    pattern, example = _ENDPOINTS[protocol]
    if not isinstance(endpoint, str) or not re.fullmatch(pattern, endpoint):
        raise InvalidRequestError(  # It does not quote the value, which may hold a password.
            f"--otlp-traces-endpoint must be like {example} for the protocol {protocol}; {name} "
            f"chooses {' or '.join(_ENDPOINTS)}, and a key goes in OTEL_EXPORTER_OTLP_HEADERS"
        )
    try:
        metadata.version(f"opentelemetry-exporter-otlp-proto-{protocol.partition('/')[0]}")
    except metadata.PackageNotFoundError:
        raise InvalidRequestError(
            "--otlp-traces-endpoint needs OpenTelemetry; "
            "install it with: pip install 'multigraft[otel]'"
        ) from None
    return endpoint, protocol
