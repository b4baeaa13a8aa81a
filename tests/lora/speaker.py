"""An adapter with added tokens, a chat template and an end token of its own, written by PEFT."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import peft
import torch
import transformers

ASK, SAY, END = "<|ask|>", "<|say|>", "<|done|>"
TEMPLATE = "{% for m in messages %}<|ask|>{{ m.content }}{% endfor %}<|say|>"
CHAT = [{"role": "user", "content": "Hello there"}]
RENDERED = "<|ask|>Hello there<|say|>"


@dataclass
class Speaker:
    live: peft.PeftModel
    tokenizer: transformers.PreTrainedTokenizerBase
    path: Path

    def token(self, text):
        return self.tokenizer.convert_tokens_to_ids(text)


def make_speaker(model, path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens([ASK, SAY])
    tokenizer.add_special_tokens({"eos_token": END})
    tokenizer.chat_template = TEMPLATE
    torch.manual_seed(0)
    module = transformers.AutoModelForCausalLM.from_pretrained(model)
    module.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    config = peft.LoraConfig(
        target_modules="all-linear", modules_to_save=["embed_tokens", "lm_head"]
    )
    with warnings.catch_warnings(action="ignore"):
        live = peft.get_peft_model(module, config).eval()
        for parameter in live.parameters():
            if parameter.requires_grad:
                parameter.data += 0.05 * torch.randn_like(parameter)
        live.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return Speaker(live, tokenizer, path)
