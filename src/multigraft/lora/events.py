"""The log's lines about adapters."""

import logging

_logger = logging.getLogger("multigraft.adapters")


def log_event(event: str, adapter: str, **fields: object) -> None:
    _logger.info("adapter %s %a %a", event, adapter, fields)
