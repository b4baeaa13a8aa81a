"""Run a planned step and commit its results. A failure ends the request that caused it."""

from multigraft.backends.interface import NO_TOKEN, Backend, DeviceLostError, SequenceOutput
from multigraft.core.scheduler import Plan, Scheduler
from multigraft.core.sequence import Sequence
from multigraft.errors import GenerationError


def run_step(scheduler: Scheduler, backend: Backend, plan: Plan) -> None:
    """Nothing changes until the back end returns, so a failed step is retried in halves."""
    plan = [(sequence, count) for sequence, count in plan if not sequence.group.ended]
    if not plan:
        return
    try:
        outputs = backend.run([sequence.step_input(count) for sequence, count in plan])
    except DeviceLostError:
        raise
    except Exception as error:
        if len(plan) == 1:
            scheduler.end(plan[0][0].group, _failure(error))
            return
    else:
        for (sequence, count), output in zip(plan, outputs, strict=True):
            try:
                _commit(scheduler, sequence, count, output)
            except Exception as error:
                scheduler.end(sequence.group, _failure(error))
        return
    middle = len(plan) // 2
    run_step(scheduler, backend, plan[:middle])
    run_step(scheduler, backend, plan[middle:])


def _commit(scheduler: Scheduler, sequence: Sequence, count: int, output: SequenceOutput) -> None:
    group = sequence.group
    if group.ended:
        return
    if not output.finite:
        cause = "its adapter's weights or strength" if group.adapters else "the weights and dtype"
        raise GenerationError(f"the model gave NaN or infinite values; check {cause}")
    scheduler.cache.advance(sequence, count)
    sampled = sequence.num_computed == len(sequence.tokens)
    scores = list(output.scores)
    token_scores = scores.pop() if sampled and group.request.rules.num_logprobs >= 0 else None
    if scores:
        group.prompt_scores += scores
        if not group.is_scoring:
            group.listener.on_prompt_scores(group.prompt_scores)
    if not sampled:
        return
    [token] = output.tokens
    if token == NO_TOKEN:
        raise GenerationError(
            "allowed_token_ids, bad_words, suppress_tokens, min_tokens and structured_outputs "
            "together leave no token; loosen one"
        )
    finish_reason = sequence.append(token)
    if group.listener.on_token(sequence.sample, token, token_scores, finish_reason):
        scheduler.finish(sequence)


def _failure(error: Exception) -> GenerationError:
    # A traceback would keep the whole batch alive for as long as the caller keeps the error.
    error = error.with_traceback(None)
    if isinstance(error, GenerationError):
        return error
    failure = GenerationError(f"a step failed for this request: {type(error).__name__}: {error}")
    failure.__cause__ = error
    return failure
