"""What becomes of a field that a pooling route does not declare."""

from multigraft.api.request_fields import FIELDS, Accepted, Refused
from multigraft.api.sampling_params import SamplingParams

_ELSEWHERE = Refused("it belongs to another route; leave it out")
_REFUSED = {
    "use input": "input_ids inputs prompt prompt_token_ids text",
    "use prompt_name, or /pooling for a task": "input_type task",
    "use dimensions": "output_dimension",
    "use encoding_format and embed_dtype": "embedding_type embedding_types output_dtype",
    "use max_tokens_per_doc": "max_chunks_per_doc",
    "give each document as one text": "rank_fields",
    "use truncate_prompt_tokens": "truncation",
    "use top_n, at /rerank": "top_k top_n",
    "use /pooling, whose task token_embed gives a vector for each token": (
        "late_chunking return_multivector"
    ),
    "set it in --pooler-config": "returned_token_ids step_tag_id",
}

POOLING_FIELDS: dict[str, Accepted | Refused] = {
    **{name: _ELSEWHERE if kind is Accepted.HONOURED else kind for name, kind in FIELDS.items()},
    # Nothing is sampled, and a batch job gives every line a seed.
    **dict.fromkeys(SamplingParams.__annotations__, Accepted.HARMLESS),
    "mm_processor_kwargs": Accepted.HARMLESS,  # Only a route that has it reads images.
    **dict.fromkeys(("instruction", "prompt_name"), _ELSEWHERE),
    "encoding_format": Refused("this route gives only floats", ("float",)),
    **{name: Refused(instead) for instead, names in _REFUSED.items() for name in names.split()},
}
