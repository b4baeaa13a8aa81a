"""Run a planned step and commit its results. A failure ends the request that caused it."""

from multigraft.backends.interface import NO_TOKEN, Backend, DeviceLostError, Scores, SequenceOutput
from multigraft.core.scheduler import Plan, Scheduler
from multigraft.core.sequence import Sequence
from multigraft.errors import GenerationError


def run_step(scheduler: Scheduler, backend: Backend, plan: Plan) -> None:
    """A plan that a bidirectional span has taken past the back end's rows runs in several calls."""
    if scheduler.num_rows <= scheduler.max_rows:
        _run(scheduler, backend, plan)
        return
    first = num_rows = 0
    for index, (_, count) in enumerate(plan):
        if (num_rows := num_rows + count) > scheduler.max_rows:
            _retry(scheduler, backend, plan[first:index])
            first, num_rows = index, count
    _retry(scheduler, backend, plan[first:])


def _run(scheduler: Scheduler, backend: Backend, plan: Plan) -> None:
    """Nothing changes until the back end returns, so a failed step can be retried.

    It is retried without its drafts, and then in halves.
    """
    if not plan:
        return
    try:
        outputs = backend.run([sequence.step_input(count) for sequence, count in plan])
    except DeviceLostError:
        raise
    except Exception as error:
        if len(plan) == 1 and not plan[0][0].draft:
            scheduler.end(plan[0][0].group, _failure(error))
            return
    else:
        spoiled = []
        for (sequence, count), output in zip(plan, outputs, strict=True):
            sequence.may_defer = not output.deferred
            if output.deferred:
                scheduler.defer(sequence, count)
                continue
            try:
                if not sequence.draft:
                    _commit(scheduler, sequence, count, output)
                elif output.finite:
                    _commit_draft(scheduler, sequence, output)
                else:
                    spoiled.append((sequence, count))
            except Exception as error:
                scheduler.end(sequence.group, _failure(error))
        if spoiled:
            _run_without_drafts(scheduler, backend, spoiled)
        return
    if any(sequence.draft for sequence, _ in plan):
        _run_without_drafts(scheduler, backend, plan)
        return
    middle = len(plan) // 2
    _retry(scheduler, backend, plan[:middle])
    _retry(scheduler, backend, plan[middle:])


def _retry(scheduler: Scheduler, backend: Backend, plan: Plan) -> None:
    _run(scheduler, backend, [item for item in plan if not item[0].group.ended])


def _run_without_drafts(scheduler: Scheduler, backend: Backend, plan: Plan) -> None:
    for sequence, _ in plan:
        if sequence.draft:
            scheduler.drafts.withdraw(sequence)
    _retry(scheduler, backend, plan)


def _commit(scheduler: Scheduler, sequence: Sequence, count: int, output: SequenceOutput) -> None:
    group = sequence.group
    if group.ended:
        return
    if not output.finite:
        cause = "its adapter's weights or strength" if group.adapters else "the weights"
        raise GenerationError(
            f"the model gave NaN or infinite values; check {cause}. If it runs in float16, as on "
            "a T4 or V100, it may have overflowed; use dtype='float32'"
        )
    scheduler.cache.advance(sequence, count)
    sampled = sequence.num_computed == len(sequence.tokens)
    if output.hidden is not None:
        group.next_hidden = sequence.num_computed
        head = next((each.head for each, _ in group.adapters if each.head), ())
        group.listener.on_hidden(output.hidden, head)
        if sampled:
            scheduler.finish(sequence)
        return
    scores, token_scores = output.scores, None
    if sampled and sequence.rules.num_logprobs >= 0:
        *scores, token_scores = scores
    if scores:
        group.num_prompt_scores += len(scores)
        group.listener.on_prompt_scores(list(scores))
    if not sampled:
        return
    if group.request.targets or _append(sequence, output.tokens[0], token_scores):
        scheduler.finish(sequence)


def _commit_draft(scheduler: Scheduler, sequence: Sequence, output: SequenceOutput) -> None:
    """Keep each sampled token for as long as the draft before it was right."""
    draft, num_accepted, is_over = sequence.draft, 0, False
    for num_accepted, token in enumerate(output.tokens):
        is_over = _append(sequence, token, output.scores[num_accepted] if output.scores else None)
        if is_over or num_accepted == len(draft) or token != draft[num_accepted]:
            break
    scheduler.cache.accept_draft(sequence)
    scheduler.drafts.verified(sequence, num_accepted)
    if is_over:
        scheduler.finish(sequence)


def _append(sequence: Sequence, token: int, scores: Scores | None) -> bool:
    """Returns whether the sample is over."""
    if token == NO_TOKEN:
        raise GenerationError(
            "allowed_token_ids, bad_words, suppress_tokens, min_tokens and structured_outputs "
            "together leave no token; loosen one"
        )
    finish_reason = sequence.append(token)
    return sequence.group.listener.on_token(sequence.sample, token, scores, finish_reason)


def _failure(error: Exception) -> GenerationError:
    # A traceback would keep the whole batch alive for as long as the caller keeps the error.
    error = error.with_traceback(None)
    if isinstance(error, GenerationError):
        return error
    failure = GenerationError(f"a step failed for this request: {type(error).__name__}: {error}")
    failure.__cause__ = error
    return failure
