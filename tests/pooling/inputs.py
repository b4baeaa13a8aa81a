"""Models whose tokenizers and files shape a pooling request's prompt."""

import shutil

import transformers
from tokenizers.processors import TemplateProcessing

LONG = "The quick brown fox jumps over the lazy dog and runs far away. " * 6
SCORE_TEMPLATE = (
    "{% for m in messages if m.role == 'system' %}Task: {{ m.content }}\n{% endfor %}"
    "<|im_start|>Query: {{ (messages | selectattr('role', 'eq', 'query') | first).content }}\n"
    "Document: {{ (messages | selectattr('role', 'eq', 'document') | first).content }}"
    "<|im_end|>\nRelevant:"
)


def framed(base, folder):
    """A copy whose tokenizer opens and closes each text with a special token."""
    shutil.copytree(base, folder)
    own = transformers.AutoTokenizer.from_pretrained(base)
    backend = own.backend_tokenizer
    backend.post_processor = TemplateProcessing(
        single="<|im_start|> $A <|im_end|>",
        pair="<|im_start|> $A <|im_end|> <|im_start|> $B <|im_end|>",
        special_tokens=[("<|im_start|>", 1), ("<|im_end|>", 2)],
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>"
    )
    tokenizer.chat_template = own.chat_template
    tokenizer.save_pretrained(folder)
    return tokenizer
