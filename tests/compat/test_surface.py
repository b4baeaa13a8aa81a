"""vLLM's import paths and call styles, old and new."""

import argparse
import asyncio
import dataclasses
import importlib.metadata
import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import multigraft
from multigraft import LoRARequest, RequestOutputKind
from multigraft.errors import AdapterError, EngineClosedError, InvalidRequestError
from tests.engine.rig import greedy, tokens, until

PROMPT = "hello world"


@pytest.fixture(scope="module")
def engine(vllm, mistral):
    with vllm.LLM(mistral, enable_lora=True, load_format="auto", max_model_len=-1) as llm:
        yield llm


@pytest.fixture(scope="module")
def lora(adapters):
    return LoRARequest("usual", 1, str(adapters / "usual"))


@pytest.fixture(scope="module")
def wanted(mistral, lora):
    """The adapter's answer, which is not the base's."""
    with multigraft.LLM(mistral) as llm:
        base, adapted = llm.generate([PROMPT] * 2, greedy(), lora_request=[None, lora])
    assert tokens(base) != tokens(adapted)
    return adapted


@pytest.mark.parametrize(
    "line",
    [
        "from vllm import *; LLM, LLMEngine, SamplingParams, RequestOutput, TokensPrompt",
        "from vllm import AsyncEngineArgs, AsyncLLMEngine, CompletionOutput, EngineArgs",
        "from vllm.lora.request import LoRARequest; assert LoRARequest is multigraft.LoRARequest",
        "from vllm.sampling_params import RequestOutputKind, SamplingParams",
        "from vllm.outputs import CompletionOutput, RequestOutput",
        "from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs",
        "from vllm.engine.async_llm_engine import AsyncEngineDeadError, AsyncLLMEngine",
        "from vllm.v1.engine.async_llm import AsyncLLM; assert AsyncLLM is vllm.AsyncLLMEngine",
        "from vllm.inputs import TextPrompt; assert TextPrompt(prompt='a') == {'prompt': 'a'}",
        "from vllm.utils import random_uuid; assert random_uuid() != random_uuid()",
        "from vllm.usage.usage_lib import UsageContext; UsageContext.API_SERVER",
        "from vllm.sequence import Logprob; assert Logprob is vllm.logprobs.Logprob",
        "import vllm.entrypoints.llm as module; assert module.LLM is vllm.LLM",
    ],
)
def test_import_paths(vllm, line):
    exec(line, {"vllm": vllm, "multigraft": multigraft})


def test_the_version_is_one_of_vllm(vllm):
    multigraft.compat.install()  # A second time changes nothing.
    assert vllm.__version__ == vllm.version.__version__ == importlib.metadata.version("vllm")
    assert ".".join(map(str, vllm.__version_tuple__)) == vllm.__version__


@pytest.mark.parametrize(
    ("line", "kind", "instead"),
    [
        ("from vllm.pooler import Pooler as P; P()", ImportError, "LLM.embed"),
        ("vllm.sampling_params.BeamSearchParams(2, 8)", ImportError, "cumulative_logprob"),
        ("vllm.sampling_params.LogitsProcessor()", ImportError, "logit_bias"),
        ("import vllm.worker.worker as w; w.Worker()", ImportError, "load_adapter"),
        ("vllm.entrypoints.openai.api_server.build_app(None)", ImportError, "multigraft serve"),
        ("import vllm.new_thing as n; n.f()", ImportError, "vllm.new_thing.f .*from-vllm.md"),
        ("vllm.ModelRegistry.get_supported_archs()", ImportError, "models.md"),
        ("llm.sleep()", AttributeError, "close"),
        ("llm.llm_engine.model_executor", AttributeError, "load_adapter"),
        ("vllm.LLM('m', pipeline_parallel_size=2)", ValueError, "tensor_parallel_size"),
        ("vllm.LLM('m', load_format='dummy')", ValueError, "load_format is 'dummy'.*auto"),
        ("vllm.EngineArgs('m', hf_overrides=print)", ValueError, "hf_overrides .*a dict"),
        ("vllm.LLM('m', chat_template='gone.jinja')", ValueError, "chat_template 'gone.jinja'"),
        ("vllm.SamplingParams(use_beam_search=True)", ValueError, "cumulative_logprob"),
        ("vllm.SamplingParams(guided_decoding=object())", ValueError, "guided_decoding is <"),
        ("vllm.SamplingParams().logits_processors = [print]", ValueError, "logit_bias"),
        ("p = vllm.SamplingParams(); p.max_token = 3; llm.generate('a', p)", ValueError, "mean"),
        ("vllm.SamplingParams(length_penalty=0)", ValueError, "length_penalty is 0"),
        ("vllm.SamplingParams(trace_decode_token_ids=[1])", ValueError, "trace_decode_token_ids"),
        ("vllm.SamplingParams(max_token=3)", ValueError, "nearest is 'max_tokens'"),
        ("llm.generate('a', guided_options_request={'a': 1})", ValueError, "guided_json"),
        ("llm.generate('a', lora=1)", ValueError, "nearest is 'lora_request'"),
        ("llm.generate(['a', 'b'], None, [[1]])", ValueError, "each of 2 prompts"),
        ("llm.generate()", ValueError, "prompts is None"),
    ],
)
def test_what_is_not_supported_names_the_alternative(vllm, engine, line, kind, instead):
    with pytest.raises(kind, match=instead):
        exec(line, {"vllm": vllm, "llm": engine})


def test_a_program_can_probe_for_what_is_missing(vllm, engine):
    assert not hasattr(vllm, "BeamSearchParams")
    assert not hasattr(engine, "sleep")


def test_structured_outputs_in_old_and_new_styles(vllm, engine):
    from vllm.model_executor.guided_decoding.guided_fields import GuidedDecodingRequest
    from vllm.sampling_params import GuidedDecodingParams, StructuredOutputsParams

    plain, word = vllm.SamplingParams(), ["Hello"]
    late = plain.clone()
    late.guided_decoding = GuidedDecodingParams.from_optional(choice=word, regex=None)
    for params, guide in [
        (vllm.SamplingParams(structured_outputs=StructuredOutputsParams(choice=word)), None),
        (vllm.SamplingParams(guided_decoding=GuidedDecodingParams(choice=word, backend="x")), None),
        (pickle.loads(pickle.dumps(late)), None),
        (plain, {"guided_choice": word, "guided_decoding_backend": "outlines"}),
        ([plain], GuidedDecodingRequest(guided_regex="Hello")),
        (pd.Series([plain]), {"guided_choice": pd.Series(["Hello"])}),
        (None, {"guided_grammar": 'root ::= "Hello"'}),
    ]:
        [output] = engine.generate(PROMPT, params, guided_options_request=guide)
        assert (output.outputs[0].text, output.outputs[0].finish_reason) == ("Hello", "stop")
    assert plain.guided_decoding is GuidedDecodingParams.from_optional(json=None) is None
    vllm.EngineArgs("m", guided_decoding_backend="outlines")
    vllm.EngineArgs("m", structured_outputs_config={"backend": "xgrammar"})


def test_call_styles_of_generate(vllm, engine, lora, wanted):
    old = {"use_beam_search": False, "length_penalty": 1.0, "spaces_between_special_tokens": False}
    params = vllm.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, **old)
    params, ids = pickle.loads(pickle.dumps(params.clone())), wanted.prompt_token_ids
    for [output] in (
        engine.generate([PROMPT], params, None, False, lora),
        engine.generate(prompt_token_ids=[ids], sampling_params=params, lora_request=lora),
        engine.generate(None, params, ids, lora_request=[lora]),
        engine.generate("other text", params, [ids], lora_request=lora),
        engine.generate(vllm.TokensPrompt(prompt_token_ids=ids), params, lora_request=lora),
        engine.generate(PROMPT, params, lora_request=lora, priority=[0], tokenization_kwargs=None),
    ):
        assert output.outputs == wanted.outputs


def test_chat_takes_a_template_and_a_positional_adapter(vllm, mistral, lora, wanted, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ messages[0].content }} world", "utf-8-sig")
    with vllm.LLM(mistral, chat_template=template) as llm:
        hello = [{"role": "user", "content": "hello"}]
        [output] = llm.chat(hello, greedy(), False, lora, chat_template_content_format="auto")
        assert output.outputs == wanted.outputs
        [output] = llm.chat(hello, greedy(), chat_template="my {{ messages[0].content }}")
        assert output.prompt == "my hello"


def test_generation_config_can_be_left_unread(vllm, mistral, tmp_path):
    model = shutil.copytree(mistral, tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"temperature": 0.5}))
    for source, temperature in (("auto", 0.5), ("vllm", 1.0)):
        with vllm.LLM(model, generation_config=source) as llm:
            assert llm.get_default_sampling_params().temperature == temperature


def test_what_programs_read_from_an_engine(vllm, engine, mistral, wanted):
    config = engine.llm_engine.model_config
    assert (config.model, config.max_model_len) == (str(mistral), 32768)
    for tokenizer in (engine.llm_engine.tokenizer, vllm.tokenizers.get_tokenizer(mistral)):
        assert tokenizer.encode(PROMPT) == wanted.prompt_token_ids
        assert len(tokenizer) == config.get_vocab_size()
    assert engine.reset_prefix_cache() is False


def test_adapters_can_be_loaded_by_their_integers(engine, lora):
    inner = engine.llm_engine
    with pytest.raises(AdapterError, match="nowhere"):
        inner.add_lora(LoRARequest("bad", 2, "/nowhere"))
    assert inner.add_lora(lora)
    assert (inner.list_loras(), len(engine.list_adapters())) == ({1}, 1)
    assert [inner.remove_lora(1), inner.remove_lora(1), engine.list_adapters()] == [True, False, []]


def test_engine_args_from_a_command_line(vllm, mistral):
    parser = vllm.utils.FlexibleArgumentParser()
    parser.add_argument("--seed", type=int, default=5)
    vllm.AsyncEngineArgs.add_cli_args(parser).add_argument("--num_threads", default="its own")
    flags = "--max_model_len 64 -tp 1 --enable-lora --swap-space 4 --no-enable-prefix-caching"
    args = vllm.EngineArgs.from_cli_args(
        parser.parse_args(["--model", str(mistral), "--num-threads", "x", *flags.split()])
    )
    assert (args.seed, args.enable_prefix_caching, args.num_threads) == (5, False, None)
    for llm in (vllm.LLM(**dataclasses.asdict(args)), vllm.LLM.from_engine_args(args)):
        with llm:
            assert llm.model_config.max_model_len == 64
    plain = vllm.EngineArgs.add_cli_args(argparse.ArgumentParser())
    with pytest.raises(InvalidRequestError, match="tensor_parallel_size"):
        vllm.EngineArgs.from_cli_args(plain.parse_args(["--pipeline-parallel-size", "2"]))


def drain(inner):
    outputs = []
    while inner.has_unfinished_requests():
        outputs += inner.step()
    return outputs


def test_add_request_and_step(vllm, mistral, lora, wanted):
    inner, ids = vllm.LLMEngine.from_engine_args(vllm.EngineArgs(mistral)), wanted.prompt_token_ids
    assert inner.step() == []
    inner.add_request("old", None, greedy(), ids, lora_request=lora)
    inner.add_request("named", prompt=PROMPT, sampling_params=greedy(), lora_request=lora)
    inner.add_request("new", PROMPT, greedy(output_kind=RequestOutputKind.FINAL_ONLY), 0.0, lora)
    inner.add_request("delta", PROMPT, greedy(output_kind=RequestOutputKind.DELTA), None, lora)
    inner.add_request("fourth", PROMPT, greedy(), lora)
    with pytest.raises(InvalidRequestError, match="request_id"):
        inner.add_request("old", PROMPT, greedy())
    with pytest.raises(InvalidRequestError, match="empty"):
        inner.add_request("bad", "", greedy())
    assert inner.get_num_unfinished_requests() == 5
    outputs = drain(inner)
    last = {output.request_id: tokens(output) for output in outputs if output.finished}
    assert last["old"] == last["named"] == last["new"] == last["fourth"] == tokens(wanted)
    assert [output.request_id for output in outputs].count("new") == 1
    assert [t for o in outputs if o.request_id == "delta" for t in tokens(o)] == tokens(wanted)

    inner.add_request("late", PROMPT, greedy())
    inner.shutdown()
    [failed] = drain(inner)
    assert isinstance(failed.error, EngineClosedError)
    assert (failed.finished, failed.outputs[0].finish_reason) == (True, "error")


def test_an_abort_ends_a_step_on_another_thread(engine):
    inner, endless = engine.llm_engine, greedy(30000, n=8, output_kind=RequestOutputKind.FINAL_ONLY)
    inner.add_request("endless", PROMPT, endless)
    with ThreadPoolExecutor(1) as pool:
        step = pool.submit(inner.step)
        until(lambda: engine.stats().num_running)
        inner.abort_request("endless")
        assert step.result() == []
    assert engine.stats().kv_blocks_used == 0


def test_call_styles_of_the_async_engine(vllm, mistral, lora, wanted):
    args, ids = vllm.AsyncEngineArgs(mistral, served_model_name="m"), wanted.prompt_token_ids
    context = vllm.usage.usage_lib.UsageContext.API_SERVER
    engine = vllm.AsyncLLMEngine.from_engine_args(args, usage_context=context)

    async def main():
        for stream in (
            engine.generate(PROMPT, greedy(), "0", lora),
            engine.generate(None, greedy(), "1", ids, lora_request=lora),
            engine.generate(None, greedy(), "2", prompt_token_ids=ids, lora_request=lora),
            engine.generate(
                inputs=PROMPT, sampling_params=greedy(), request_id="3", lora_request=lora
            ),
            engine.generate(PROMPT, greedy(), request_id="4", lora_request=lora, priority=0),
            await engine.add_request("5", PROMPT, greedy(), lora_request=lora),
        ):
            assert [output async for output in stream][-1].outputs == wanted.outputs
        for tokenizer in (await engine.get_tokenizer(), engine.get_tokenizer(), engine.tokenizer):
            assert tokenizer.encode(PROMPT) == tokenizer(PROMPT).input_ids == ids
        assert (await engine.get_model_config()).max_model_len == 32768
        assert await engine.add_lora(lora)
        assert await engine.list_loras() == {1}
        assert await engine.remove_lora(1)

    asyncio.run(main())
    assert (engine.is_running, engine.errored) == (True, False)
    engine.shutdown()
    assert (engine.is_running, engine.errored) == (False, True)
