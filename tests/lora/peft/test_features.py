"""Each kind of adapter that PEFT writes, through the engine, against the model that wrote it."""

import random

import pytest

from multigraft import SamplingParams
from tests.lora.trained import VOCAB_SIZE, Family, assert_equal_to_peft
from tests.oracle import divergences, scored_greedy

ENDS = ["embed_tokens", "lm_head"]
ADDED = [*range(VOCAB_SIZE, VOCAB_SIZE + 3)]
FEW = {"target_modules": ["q_proj", "down_proj"]}
# So small that the other tensors have to account for the distance from the base.
FAINT = {"target_modules": ["v_proj"], "lora_alpha": 1e-4}
IA3 = {"ia3": True, "feedforward_modules": ["down_proj"]}

DECODER = {
    "plain": {},
    "dora": {"use_dora": True, "use_rslora": True, "rank_pattern": {"k_proj": 3}},
    "embedding": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head"]},
    "dora_ends": {"target_modules": ENDS, "use_dora": True},
    "saved_embedding": FAINT | {"modules_to_save": ["embed_tokens"]},
    "saved_head": FAINT | {"modules_to_save": ["lm_head"]},
    "saved_norms": FAINT | {"modules_to_save": ["norm", "input_layernorm"]},
    "tokens": FAINT | {"trainable_token_indices": [70, 3]},
    "tokens_apart": FAINT | {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [9, 200]}},
    "added_saved": FEW | {"added": 70, "modules_to_save": ENDS},
    "added_frozen": FEW | {"added": 3},
    "added_dora": {"added": 3, "target_modules": ENDS, "use_dora": True},
    "added_tokens": FEW | {"added": 3, "trainable_token_indices": [3, *ADDED]},
    "fewer_dora": {"added": -5, "target_modules": ENDS, "use_dora": True},
    "ia3": IA3 | {"target_modules": ["k_proj", "v_proj", "down_proj"]},
}
TIED = {
    "tied_lora": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "tied_saved": FAINT | {"modules_to_save": ["lm_head"], "ensure_weight_tying": True},
    "added_saved_head": FEW | {"added": 3, "modules_to_save": ["lm_head"]},
    "added_saved_embedding": FEW | {"added": 3, "modules_to_save": ["embed_tokens"]},
    "added_tokens_alone": DECODER["added_tokens"] | {"saving": {"save_embedding_layers": False}},
    "tokens_under_lora": {"target_modules": ["lm_head"], "trainable_token_indices": [3, 9]},
}
BIASED = {
    "lora_bias": {"lora_bias": True, "target_modules": ["lm_head", "k_proj", "up_proj"]},
    "all_biases": FAINT | {"bias": "all"},
    "own_biases": FAINT | {"bias": "lora_only"},
    "all_at_once": {"bias": "all", "lora_bias": True, "modules_to_save": ["mlp"]},
    "dora_biases": {"bias": "all", "use_dora": True},
    "some_layers": FEW | {"layers_to_transform": [1], "exclude_modules": ".*mlp.*"},
    "ia3_shared_input": {"ia3": True, "target_modules": ["q_proj", "up_proj", "lm_head"]}
    | {"feedforward_modules": ["up_proj"], "modules_to_save": ["norm"]},
    "ia3_into_head": {
        "ia3": True,
        "target_modules": ["lm_head"],
        "feedforward_modules": ["lm_head"],
    },
}
MIXTURE = {
    "all_linear": {},
    "stacks": {"target_modules": [], "target_parameters": ["gate_up_proj", "experts.down_proj"]},
    "one_stack": FAINT
    | {"target_parameters": ["gate_up_proj"], "alpha_pattern": {"gate_up_proj": 9}},
    "other_stack": {"target_modules": [], "target_parameters": ["experts.down_proj"]},
    "router": {"target_modules": ["gate"], "rank_pattern": {"gate.weight": 2}},
    "saved_router": FAINT | {"modules_to_save": ["gate"]},
}
CONV = {"fan_in_fan_out": True}
KINDS = {
    "llama3": DECODER | BIASED,
    "qwen2": DECODER | TIED,
    "gemma3": {
        "dora_ends": DECODER["dora_ends"],
        "tokens": DECODER["tokens"],
        "norms": FAINT | {"modules_to_save": ["k_norm", "post_feedforward_layernorm", "norm"]},
    },
    "gemma3_multimodal": {
        "with_vision": FEW | {"use_dora": True},
        "regex": {"target_modules": r"model\.language_model\..*\.0\..*_proj"},
        "added_saved": DECODER["added_saved"],
    },
    "gpt2": {
        "dora": CONV | {"use_dora": True, "bias": "all"},
        "tables": {"target_modules": ["wte", "wpe"], "use_dora": True},
        "saved": CONV | {"modules_to_save": ["wpe", "wte", "ln_1", "attn.c_proj"]},
        "ia3": CONV | {"ia3": True},
    },
    "mixtral": MIXTURE,
    "qwen3_moe": MIXTURE,
    "granite": {
        "everything": {"target_modules": [*ENDS, "o_proj"], "use_dora": True, "bias": "all"}
    },
    "phi3": {"dora": {"use_dora": True}},
    "mpt": {"dora": {"use_dora": True, "modules_to_save": ["norm_f"]}},
}


@pytest.fixture(scope="module", params=KINDS)
def case(request, families):
    family = families(request.param)
    return family, {name: family.train(**kind) for name, kind in KINDS[request.param].items()}


def test_float32(case):
    assert_equal_to_peft(*case)


def test_bfloat16(case, tmp_path):
    family, adapters = case
    if count := getattr(family.module.config, "num_local_experts", 0):
        # Rounding flips a near tie between experts, unless every one is chosen.
        family = Family(family.name, tmp_path, num_experts_per_tok=count)
        adapters = {name: family.train(**kind) for name, kind in MIXTURE.items()}
    means = {}
    with family.open("bfloat16") as llm:
        for name, each in adapters.items():
            [output] = scored_greedy(llm, [each.prompt], [each.path], max_tokens=3, num_logprobs=-1)
            means[name] = divergences(output, each.logprobs(output)).mean()
    assert {name: mean for name, mean in means.items() if not 0 < mean < 1e-3} == {}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_identical_bits_alone_and_among_all_the_others(case, dtype):
    family, adapters = case
    params = SamplingParams(
        temperature=0, max_tokens=6, logprobs=5, ignore_eos=True, detokenize=False
    )
    work = [(each.prompt, each.path) for each in adapters.values()]
    work.append(({"prompt_token_ids": [5, 6, 7]}, None))

    def bits(llm, work):
        prompts, paths = map(list, zip(*work, strict=True))
        outputs = llm.generate(prompts, params, lora_request=paths, use_tqdm=False)
        return [(each.outputs[0].token_ids, each.outputs[0].logprobs) for each in outputs]

    with family.open(dtype) as llm:
        assert bits(llm, work) == [bits(llm, [each])[0] for each in work]


def drawn_options(seed):
    """Any combination that PEFT can run."""
    rng = random.Random(seed)

    def some(names):
        return [name for name in names if rng.random() < 0.4]

    inner = ["k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    ends = rng.choice(["none", "lora", "saved", "tokens"])
    targets = ["q_proj", *some(inner), *(ENDS if ends == "lora" else [])]
    options = {
        "added": rng.choice([0, 0, 2, 65, -3]),
        "target_modules": rng.choice([targets, f"(.*\\.)?({'|'.join(targets)})"]),
        "r": rng.choice([1, 3, 8, 17]),
        "lora_alpha": rng.choice([1, 2.5, 8]),
        "use_rslora": rng.random() < 0.3,
        "rank_pattern": dict.fromkeys(some(inner), 2),
        "alpha_pattern": dict.fromkeys(some(inner), 5),
        "exclude_modules": some(["0.self_attn.o_proj", "1.mlp.up_proj"]),
        "bias": rng.choice(["none", "all", "lora_only"]),
        "modules_to_save": some(["norm", "post_attention_layernorm", "1.mlp"]),
        rng.choice(["use_dora"] + ["lora_bias"] * (ends != "lora")): rng.random() < 0.6,
    }
    if ends == "saved":
        options["modules_to_save"] += rng.choice([ENDS, ENDS[:1], ENDS[1:]])
        options["ensure_weight_tying"] = rng.random() < 0.5
    if ends == "tokens":
        options["trainable_token_indices"] = [70, *some([3, 9, 200])]
    if ends != "lora" and options["target_modules"] is targets and rng.random() < 0.3:
        options["layers_to_transform"] = rng.choice([0, [1]])
    return options


@pytest.mark.parametrize(("name", "seeds"), [("llama3", range(30)), ("qwen2", range(30, 60))])
def test_combinations_of_options(families, name, seeds):
    family = families(name)
    with family.open("float32") as llm:
        for options in map(drawn_options, seeds):
            assert family.train(**options).error(llm) < 1e-3, options
