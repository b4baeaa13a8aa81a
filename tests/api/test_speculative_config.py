"""The ways in which vLLM's users ask for speculation."""

import json
from dataclasses import asdict, replace

import pytest

from multigraft.api.engine_config import EngineConfig
from multigraft.api.options.speculation import SpeculativeConfig, lacked_method
from multigraft.cli.main import build_app, own_flags
from multigraft.cli.vllm_flags import normalize
from multigraft.compat.arguments import EngineArgs, FlexibleArgumentParser
from multigraft.errors import InvalidRequestError

LOOKUP, NONE = SpeculativeConfig(), SpeculativeConfig("none")
DRAFT = SpeculativeConfig("draft_model", 3, model="org/small")

OWN = own_flags(build_app(), "serve")


def parsed(**options):
    return EngineConfig.from_options(options).speculation


def stands_in_for(method):
    return SpeculativeConfig(replaced_method=method)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, replace(LOOKUP, is_default=True)),
        ({"method": "none", "model": "org/small"}, NONE),
        ({"method": "NGram", "disable_by_batch_size": 4}, LOOKUP),
        (
            {"prompt_lookup_max": 4, "prompt-lookup-min": 2},
            replace(LOOKUP, prompt_lookup_min=2, prompt_lookup_max=4),
        ),
        (
            {"model": "a/b", "use_heterogeneous_vocab": True},
            stands_in_for("use_heterogeneous_vocab"),
        ),
        ({"method": "ngram_gpu", "num_speculative_tokens": 5}, SpeculativeConfig("lookup", 5)),
        ({"model": "[ngram]"}, LOOKUP),
        (
            {"method": "suffix", "suffix_decoding_max_cached_requests": 0},
            replace(LOOKUP, keeps_answers=False),
        ),
        ({"model": "org/small", "num_speculative_tokens": 3, "revision": None}, DRAFT),
        ({"model": "/eagle-1/small"}, SpeculativeConfig("draft_model", model="/eagle-1/small")),
        ({"quantization": "int4"}, SpeculativeConfig("draft_model", quantization="int4")),
        ({"method": "mtp", "num_speculative_tokens": 1}, stands_in_for("mtp")),
        ({"method": "qwen3_next_mtp"}, stands_in_for("qwen3_next_mtp")),
        ({"method": "eagle3", "model": "org/head", "quantization": "x"}, stands_in_for("eagle3")),
        ({"model": "yuhuili/EAGLE-LLaMA3-Instruct-8B"}, stands_in_for("eagle")),
        ({"method": "draft_model", "model": "AngelSlim/Qwen3-8B_eagle3"}, stands_in_for("eagle3")),
    ],
)
def test_a_dict_and_its_json_select_a_method(given, expected):
    assert parsed(speculative_config=given) == expected
    assert parsed(speculative_config=json.dumps(given)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculative_config": {"num_speculative_token": 3}}, "such as 'num_speculative_tokens'"),
        ({"speculative_config": {"method": "ngarm"}}, "method is 'ngarm'; expected none, ngram"),
        ({"speculative_config": {"model": 7}}, "model is 7; expected a string"),
        ({"speculative_config": {"num_speculative_tokens": "three"}}, "expected an integer"),
        ({"speculative_config": {"method": "draft_model"}}, "needs a model, or the quantization"),
        ({"speculative_config": {"quantization": "int3"}}, "expected one of int8, int4"),
        ({"speculative_config": "{method: ngram}"}, "expected a dict or a JSON object"),
        ({"speculative_config": "[" * 10**5}, "expected a dict or a JSON object"),
        ({"speculative_config": {"method": "ngram"}, "spec_method": "mtp"}, "already 'ngram'"),
        ({"speculative_config": {"prompt_lookup_min": 5, "prompt_lookup_max": 2}}, "from 1 to 2"),
        ({"spec_tokens": -1}, "spec_tokens is -1"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(InvalidRequestError, match=message):
        parsed(**options)


@pytest.mark.parametrize(
    "line",
    [
        '--speculative-config {"model":"org/small","num_speculative_tokens":3}',
        '-sc={"model":"org/small"} -sc.num_speculative_tokens 3 -sc.draft_load_config.device cpu',
        "--speculative_config.model=org/small --speculative-config.num-speculative-tokens 3",
        '-sc {"model":"org/small","num_speculative_tokens":"3"}',
        "--spec-method draft_model --spec-model org/small --spec-tokens 3",
        "--speculative-model org/small --num-speculative-tokens 3 --ngram-prompt-lookup-max 4",
    ],
)
def test_each_form_of_the_flags_reaches_both_parsers(line):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    for words in (line.split(), normalize(line.split(), OWN).words):
        engine_args = EngineArgs.from_cli_args(parser.parse_args(words))
        assert parsed(**asdict(engine_args)) == DRAFT


@pytest.mark.parametrize("value", ["", "None"])
def test_a_flag_may_ask_for_nothing(value):
    names = "speculative_config", "spec_method", "spec_model", "speculative_model"
    assert parsed(**dict.fromkeys(names, value)).is_default


def test_a_dotted_flag_needs_a_value():
    with pytest.raises(InvalidRequestError, match=r"-sc\.method needs a value"):
        normalize(["-sc.method", "--port", "80"], OWN)


@pytest.mark.parametrize(
    ("settings", "method"),
    [
        ({"model_type": "llama", "architectures": ["LlamaForCausalLM"]}, None),
        ({"model_type": "qwen3_5", "mtp_num_hidden_layers": 1, "use_mtp": True}, None),
        ({"model_type": "llama", "architectures": ["LlamaForCausalLMEagle3"]}, "eagle3"),
        ({"model_type": "llama", "draft_vocab_size": 32000}, "eagle3"),
        ({"speculators_model_type": "eagle3", "speculators_config": {}}, "eagle3"),
        ({"medusa_num_heads": 2}, "medusa"),
        ({"model_type": "mlp_speculator"}, "mlp_speculator"),
        ({"model_type": "qwen3", "architectures": ["DFlashDraftModel"]}, "dflash"),
        ({"model_type": "gemma4_assistant"}, "mtp"),
    ],
)
def test_a_drafters_config_shows_its_method(settings, method):
    assert lacked_method(settings) == method
