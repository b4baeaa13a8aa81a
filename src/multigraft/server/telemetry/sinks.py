"""Where the records of requests go."""

from multigraft.server.settings import ServerSettings
from multigraft.server.telemetry.logs.requests import RequestLog
from multigraft.server.telemetry.record import Sink


def open_sinks(settings: ServerSettings) -> list[Sink]:
    """A replica has none, since its ingress records its requests."""
    if settings.is_replica:
        return []
    sinks: list[Sink] = [RequestLog(settings.logs_prompts)]
    if settings.otlp:
        from multigraft.server.telemetry.traces.spans import Traces  # It needs an extra.

        sinks.append(Traces(*settings.otlp))
    return sinks
