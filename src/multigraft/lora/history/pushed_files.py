"""The files that a push may hold. None is an archive or a pickle, and no name leaves the folder."""

import re

from multigraft.errors import AdapterError
from multigraft.lora.source.pooling_files import POOLING_PATTERNS, is_pooling_file
from multigraft.lora.source.text_files import TEXT_PATTERNS
from multigraft.lora.source.version import CONFIG_FILE
from multigraft.lora.source.weights import PICKLED_FILE, WEIGHTS_FILES

GGUF_FILE = "adapter.gguf"
PUSHED_WEIGHTS = (*(name for name in WEIGHTS_FILES if name != PICKLED_FILE), GGUF_FILE)
# That this file exists changes how the weights are read. It is a pickle, so a push has it empty.
TORCHTUNE_MARK = "adapter_model.pt"
TEMPLATES_FOLDER = "additional_chat_templates"

_NAMES = (CONFIG_FILE, *PUSHED_WEIGHTS, *TEXT_PATTERNS)
_GGUF = re.compile(r"[^./\\][^/\\]*\.gguf", re.IGNORECASE)
_TEMPLATE = re.compile(rf"{TEMPLATES_FOLDER}/\w[\w .+-]{{0,63}}\.jinja", re.ASCII)


def stored_name(sent: str) -> str:
    """The name under which a file of a push is kept."""
    if _GGUF.fullmatch(sent):
        return GGUF_FILE
    if _TEMPLATE.fullmatch(sent) or (sent in (*_NAMES, TORCHTUNE_MARK) and "*" not in sent):
        return sent
    if is_pooling_file(sent):
        return sent
    raise AdapterError(
        f"a push cannot hold the file {sent[:100]!r}; it takes {', '.join(_NAMES)}, "
        f"where * is up to 64 of A-Z, a-z, 0-9 and _, and {', '.join(POOLING_PATTERNS)}, "
        "where * is a number"
    )
