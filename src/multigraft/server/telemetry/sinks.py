"""Where the records of requests go."""

from multigraft.server.settings import ServerSettings
from multigraft.server.telemetry.log import RequestLog
from multigraft.server.telemetry.record import Sink


def open_sinks(settings: ServerSettings) -> list[Sink]:
    """A replica has none, since its ingress records its requests."""
    if settings.is_replica:
        return []
    return [RequestLog(settings.logs_prompts)]
