"""The access log: a line for each request."""

import logging

from multigraft.server.telemetry.record import POLLED_ROUTES, RequestRecord
from multigraft.utils.escaping import log_fields, quoted

logger = logging.getLogger("multigraft.requests")


class RequestLog:
    def __init__(self, logs_prompts: bool = False) -> None:
        self._logs_prompts = logs_prompts

    def __call__(self, record: RequestRecord) -> None:
        if record.route in POLLED_ROUTES or not logger.isEnabledFor(logging.INFO):
            return
        head = {"event": "request", "method": record.method, "path": record.path}
        details = self._details(record)
        fields = head | {"status": record.status, "seconds": round(record.seconds, 3)} | details
        logger.info(
            "%s %s %d %.3fs%s",
            *(record.method, quoted(record.path), record.status, record.seconds),
            log_fields(details, bare=("id", "digest", "finish_reason", "error")),
            extra={"fields": fields},
        )

    def _details(self, record: RequestRecord) -> dict[str, object]:
        asked, bill, failure = record.asked, record.bill, record.failure
        fields: dict[str, object] = {
            "tenant": record.tenant or None,
            "id": bill and bill.id,
            "request_id": record.request_id or None,
            "model": bill.model if bill else asked and asked.model,
        }
        if bill:
            tokens = bill.tokens()
            fields |= {"prompt_tokens": tokens["prompt"], "completion_tokens": tokens["generation"]}
            if record.tenant:
                fields["cached_tokens"] = tokens["cached"]
                if asked and bill.adapters and {*asked.names} - {bill.model}:
                    fields["lora_weights"] = [*asked.names]
            fields["digest"] = bill.digest
            fields["finish_reason"] = ",".join(sorted(bill.finish_reasons)) or None
        if failure:
            fields["error"] = failure.type
            fields["reason"] = failure.message if self._logs_prompts else failure.reason
        if asked and self._logs_prompts:
            fields["prompt"] = asked.prompt
        return {name: value for name, value in fields.items() if value is not None}
