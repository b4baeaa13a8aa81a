"""Whether the context length cut an answer or its prompt short, as far as its usage shows."""

from contextlib import suppress
from typing import Any

from multigraft.jobs.lines import COMPLETIONS_URL, Line
from multigraft.jobs.records import Record
from multigraft.server.openai.bodies import CompletionBody
from multigraft.server.pooling.paths import POOLING_PATHS

_DEFAULT_LIMIT = CompletionBody.model_fields["max_tokens"].default
_AT_CONTEXT = "model_context_window_exceeded"  # in an answer of /v1/messages


def cut_at(line: Line, record: Record) -> int | None:
    """Return the context length that may have cut the answer, or None if it was not cut.

    Usage is summed over prompts and choices, so for several of them this errs towards a cut.
    """
    match record.response:
        case {
            "choices": [_, *_] as choices,
            "usage": {"prompt_tokens": int(num_in), "completion_tokens": int(num_out)},
        }:
            pass
        case {"object": "response", "truncation": "auto"}:  # Its usage shows no dropped turn.
            return record.max_model_len
        case {
            "object": "response",
            "status": status,
            "usage": {"input_tokens": int(num_in), "output_tokens": int(num_out)},
        }:
            choices = [{"finish_reason": "length" if status == "incomplete" else "stop"}]
        case {
            "stop_reason": str(reason),
            "usage": {
                "input_tokens": int(num_in),
                "cache_read_input_tokens": int(num_cached),
                "output_tokens": int(num_out),
            },
        }:
            num_in += num_cached
            choices = [{"finish_reason": "length" if reason == _AT_CONTEXT else "stop"}]
        case {"usage": {"prompt_tokens": int(num_in)}} if line.url in POOLING_PATHS:
            is_fitted = _integer(line.body.get("truncate_prompt_tokens")) == -1
            is_full = num_in >= (record.max_model_len or 0)
            return record.max_model_len if is_fitted and is_full else None
        case _:
            return None
    # Where no context is recorded, it was at least as long as the mean sequence.
    num_samples = _integer(line.body.get("n")) or 1
    context = record.max_model_len or -(-(num_in * num_samples + num_out) // len(choices))
    if _integer(line.body.get("truncate_prompt_tokens")) == -1 and num_in >= context - 1:
        return context
    reasons = [choice.get("finish_reason") for choice in choices if isinstance(choice, dict)]
    if "length" not in reasons or num_in + num_out < context:
        return None
    limit = _limit(line)
    if limit is not None and (num_in + limit <= context or num_out == limit * len(choices)):
        return None
    return context


def _limit(line: Line) -> int | None:
    default = _DEFAULT_LIMIT if line.url == COMPLETIONS_URL else None
    newer = line.body.get("max_completion_tokens") or line.body.get("max_output_tokens")
    return _integer(newer or line.body.get("max_tokens", default))


def _integer(value: Any) -> int | None:
    """Read an integer as the server does, which also takes 5.0 and "5"."""
    with suppress(TypeError, ValueError, OverflowError):
        return int(float(value))
    return None
