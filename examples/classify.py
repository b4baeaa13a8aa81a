"""Route support tickets with a classifier that is an adapter of the chat model."""

from pathlib import Path

from multigraft import LLM

ROUTER = Path(__file__).with_name("classifiers") / "tickets"
TICKETS = [
    "You took the money for my plan two times.",
    "The app closes whenever I attach a photo.",
    "My package should have come on Monday.",
]

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    outputs = llm.classify(TICKETS, lora_request=ROUTER, use_tqdm=False)
for ticket, output in zip(TICKETS, outputs, strict=True):
    print(f"{output.outputs.label:8} {max(output.outputs.probs):.3f} {ticket}")
