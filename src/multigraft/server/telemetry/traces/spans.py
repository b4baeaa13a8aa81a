"""A span for each request, sent by OTLP. It is made from the record, once the request has ended."""

import threading
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from multigraft.server.billing import Bill
from multigraft.server.http.middleware import QUEUED_PATHS
from multigraft.server.telemetry.record import POLLED_ROUTES, RequestRecord

_FLUSH_SECONDS = 2.0
_LATENCIES = {
    "time_in_queue": ("arrival_time", "first_scheduled_time"),
    "time_to_first_token": ("arrival_time", "first_token_time"),
    "time_in_model_prefill": ("first_scheduled_time", "first_token_time"),
    "time_in_model_decode": ("first_token_time", "finished_time"),
    "time_in_model_inference": ("first_scheduled_time", "finished_time"),
}


class Traces:
    """Spans wait in a bounded queue, from which the SDK's own thread sends them."""

    def __init__(self, endpoint: str, protocol: str) -> None:
        resource = Resource.create({"service.name": "multigraft"})
        resource = resource.merge(OTELResourceDetector().detect())  # OTEL_SERVICE_NAME wins.
        # It is not made the global provider, or FastAPI would send exceptions' messages to it.
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint, protocol)))
        self._tracer = self._provider.get_tracer("multigraft")

    def __call__(self, record: RequestRecord) -> None:
        if not record.route or record.route in POLLED_ROUTES:
            return
        span = self._tracer.start_span(
            "llm_request" if record.route in QUEUED_PATHS else record.route,
            TraceContextTextMapPropagator().extract(record.trace_headers),
            SpanKind.SERVER,
            start_time=int(record.time * 1e9),
        )
        if span.is_recording():
            span.set_attributes({k: v for k, v in _attributes(record).items() if v is not None})
            if record.status >= 400:
                span.set_status(StatusCode.ERROR, record.failure.reason if record.failure else None)
        span.end(int((record.time + record.seconds) * 1e9))

    def close(self) -> None:
        """The SDK would wait half a minute for a collector that does not answer."""
        thread = threading.Thread(target=self._provider.shutdown, daemon=True)
        thread.start()
        thread.join(_FLUSH_SECONDS)


def _attributes(record: RequestRecord) -> dict[str, Any]:
    return {
        "http.route": record.route,
        "http.response.status_code": record.status,
        "error.type": record.failure and record.failure.type,
        "gen_ai.request.model": record.asked and _encodable(record.asked.model),
        "multigraft.adapter": ",".join(map(_encodable, record.adapters)) or None,
        "multigraft.tenant": _encodable(record.tenant) or None,
    } | (_generation(record.bill, record.seconds) if record.bill else {})


def _generation(bill: Bill, seconds: float) -> dict[str, Any]:
    """The names are vLLM's, where it has one."""
    tokens = bill.tokens()
    found: dict[str, Any] = {
        "gen_ai.request.id": bill.id,
        "gen_ai.response.finish_reasons": sorted(bill.finish_reasons) or None,
        "gen_ai.usage.prompt_tokens": tokens["prompt"],
        "gen_ai.usage.completion_tokens": tokens["generation"],
        "gen_ai.latency.e2e": seconds,
        "multigraft.digest": bill.digest,
    }
    for name, ends in _LATENCIES.items():
        start, end = (getattr(bill.times, each, None) for each in ends)
        found[f"gen_ai.latency.{name}"] = end - start if start and end else None
    return found | {f"gen_ai.request.{name}": value for name, value in bill.params.items()}


def _encodable(text: str) -> str:
    """Protobuf refuses a lone surrogate, which would lose a whole batch of spans."""
    return text.encode(errors="backslashreplace").decode()


def _exporter(endpoint: str, protocol: str) -> SpanExporter:
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        return grpc.OTLPSpanExporter(endpoint)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

    has_path = urlsplit(endpoint).path.strip("/")
    return http.OTLPSpanExporter(endpoint if has_path else f"{endpoint.rstrip('/')}/v1/traces")
