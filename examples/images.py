"""Draw a sign, and ask SmolVLM two questions about it."""

from PIL import Image, ImageDraw, ImageFont

from multigraft import LLM, SamplingParams

sign = Image.new("RGB", (512, 512), "yellow")
font = ImageFont.load_default(110)
ImageDraw.Draw(sign).text((256, 256), "HARBOR", fill="black", font=font, anchor="mm")

# SmolVLM would cut the picture into 17 crops. One is enough for a sign.
one_crop = {"do_image_splitting": False}
with LLM("HuggingFaceTB/SmolVLM-256M-Instruct", mm_processor_kwargs=one_crop) as llm:
    for question in ("What word is written here?", "What color is the background?"):
        content = [{"type": "image_pil", "image_pil": sign}, {"type": "text", "text": question}]
        [output] = llm.chat(
            [{"role": "user", "content": content}],
            SamplingParams(temperature=0, max_tokens=24),
            use_tqdm=False,
        )
        print(question, output.outputs[0].text.strip())
        print(f"({output.num_cached_tokens} of {len(output.prompt_token_ids)} tokens were cached)")
