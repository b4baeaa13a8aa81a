"""What a caller may get back."""

from multigraft.api.outputs import RequestOutput
from multigraft.errors import GenerationError
from tests.simulation.model import alone, score


class Caller:
    """The caller of one request."""

    def __init__(self, processed, blend, config, towers):
        """`blend` has the content and the strength of each adapter, as of the request's arrival."""
        self.name, self.request, self.blend = processed.raw.request_id, processed.request, blend
        self.scope = blend, self.request.cache_salt, self.request.tenant.name  # of what is shared
        self.scope += tuple(span.image.digest for span in self.request.images)
        self.items, self.output = [], None
        self.num_tokens, self.hidden = 0, []
        self.is_streaming = self.aborted = False
        self.solo = alone(self.request, blend, config, towers=towers)
        self.excuses = set() if self.solo else {GenerationError}  # errors that it may end with

    def receive(self, letter):
        assert letter.request_id == self.name, "a caller got another's answer"
        assert self.output is None, "a letter came after the last"
        self.items.append(letter)
        self.num_tokens += sum(len(sample.token_ids) for sample in letter.outputs)
        if letter.finished:
            self.output = RequestOutput.joined(self.items) if self.is_streaming else letter
            self._check_ending()
            self._check_answer()

    def _check_ending(self):
        error, samples = self.output.error, self.output.outputs
        assert not error or type(error) in self.excuses, f"a bystander failed: {error!r}"
        assert [sample.index for sample in samples] == list(range(self.request.rules.num_samples))
        early = {"error"} if error else {"abort"} if self.aborted else set()
        assert {sample.finish_reason for sample in samples} <= {"stop", "length", *early}, (
            "a request ended early for no reason"
        )

    def _check_answer(self):
        """What it got before an abort or an error must be right too."""
        if not self.solo:
            assert not self.num_tokens, "a request on which the model fails got tokens"
            return
        prompt, rules = self.request.prompt, self.request.rules
        if (first := self.request.first_hidden) is not None:
            wanted = [*map(score, self.solo[0].values[first:])]
            if self.output.outputs[0].finish_reason != "stop":
                del wanted[len(self.hidden) :]
            assert self.hidden == wanted, "its hidden states differ from its solo run's"
        if (targets := self.request.targets) and self.output.outputs[0].finish_reason == "stop":
            pairs = zip(self.solo[0].values[-len(targets) :], targets, strict=True)
            total = sum(score(each + target) for each, target in pairs)
            assert self.output.outputs[0].cumulative_logprob == total, "wrong scores of targets"
        for sample, (tokens, values) in zip(self.output.outputs, self.solo, strict=True):
            start, is_cut = len(prompt), sample.finish_reason in ("abort", "error")
            end = start + len(sample.token_ids) if is_cut else len(tokens)
            assert sample.token_ids == tokens[start:end], "it differs from its solo run"
            if rules.num_logprobs >= 0:
                scores = [*map(score, values[start - 1 : end - 1])]
                assert _values(sample.logprobs) == scores, "wrong logprobs"
        if rules.num_prompt_logprobs >= 0 and self.num_tokens:
            scores = [
                score(each + target) for each, target in zip(values, prompt[1:], strict=False)
            ]
            assert _values(self.output.prompt_logprobs[1:]) == scores, "wrong prompt scores"


def _values(positions):
    return [logprob.logprob for position in positions for logprob in position.values()]
