"""Ask `LLM` about pictures under several adapters at once, and compare with PEFT."""

import copy
import shutil

import torch
from safetensors.torch import load_file, save_file

from multigraft import LLM, SamplingParams
from tests.images.making import picture, prompt
from tests.oracle import largest_error

PICTURES = [picture(0), picture(1, (30, 70))]


def open_llm(folder, **options):
    usual = {"dtype": "float32", "num_threads": 1, "max_model_len": 512, "max_logprobs": -1}
    return LLM(folder, **usual | options)


def ask(llm, family, adapters, images=PICTURES):
    """It writes only bytes, since transformers takes a generated placeholder for an input's."""
    request = {"prompt": prompt(family, len(images)), "multi_modal_data": {"image": images}}
    params = SamplingParams(
        temperature=0,
        max_tokens=4,
        logprobs=20,
        prompt_logprobs=20,
        allowed_token_ids=[*range(256)],
    )
    return llm.generate([request] * len(adapters), params, lora_request=adapters, use_tqdm=False)


def error(oracle, family, output, adapter, images=PICTURES, **processor_options):
    text = prompt(family, len(images))
    wanted = oracle.logprobs(output, text, images, adapter, **processor_options)
    return largest_error(output, wanted)


def without_tower(adapter, folder):
    """A copy in which the tower's and the connector's B are zero."""
    path = shutil.copytree(adapter, folder) / "adapter_model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    for name, each in tensors.items():
        if "lora_B" in name and not ("language_model" in name or "text_model" in name):
            each.zero_()
    save_file(tensors, path)
    return folder


def blended(oracle, strengths):
    """An oracle whose weights have each adapter's difference from the base, times its strength."""
    blend, base = copy.copy(oracle), oracle.module.state_dict()
    blend.module = copy.deepcopy(oracle.module)
    for adapter, strength in strengths.items():
        with oracle.applying(adapter) as tuned, torch.no_grad():
            merged = tuned.merge_and_unload().state_dict()
            for name, parameter in blend.module.named_parameters():
                parameter += strength * (merged[name] - base[name])
    return blend
