"""Answer about a picture with transformers in bfloat16."""

import io
import os

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

ATTENTIONS = "sdpa", "eager"


class VisionPeer:
    def __init__(self, model: str) -> None:
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        self.processor = AutoProcessor.from_pretrained(model)
        self.model = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.bfloat16).eval()

    @torch.inference_mode()
    def first_token(self, photo: bytes, question: str, options: dict) -> tuple[int, float]:
        """The prompt's length, and the best logprob. One pass is the least that `generate` does."""
        content = [{"type": "image"}, {"type": "text", "text": question}]
        text = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        images = [Image.open(io.BytesIO(photo))]
        inputs = self.processor(text=text, images=images, return_tensors="pt", **options)
        logits = self.model(**inputs.to(torch.bfloat16), logits_to_keep=1).logits
        return inputs["input_ids"].shape[1], logits[0, -1].float().log_softmax(-1).max().item()
