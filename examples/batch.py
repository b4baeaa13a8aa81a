"""Write a batch file, answer it with `multigraft batch`, and print the answers.

Both files go in the current folder. Stop it at any moment, and it goes on when it is run again.
"""

import json
import subprocess
import sys
from pathlib import Path

ADAPTERS = Path(__file__).with_name("adapters")
INPUT, OUTPUT = Path("batch-requests.jsonl"), Path("batch-answers.jsonl")
PROMPTS = ("Who wrote The Hobbit?", "Maria is 34 and lives in Paris.")


def main() -> None:
    with INPUT.open("w", encoding="utf-8") as file:
        for number, prompt in enumerate(PROMPTS, 1):
            for model in ("sql", "json", "pirate"):
                messages = [{"role": "user", "content": prompt}]
                request = {
                    "custom_id": f"{model}-{number}",
                    "method": "POST",
                    "url": "/v1/chat/completions",
                    "body": {
                        "model": model,
                        "messages": messages,
                        "temperature": 0,
                        "max_tokens": 32,
                    },
                }
                print(json.dumps(request), file=file)

    flags = ["-i", INPUT, "-o", OUTPUT, "--adapter-dir", ADAPTERS]
    if status := subprocess.call([sys.executable, "-m", "multigraft", "batch", *flags]):
        sys.exit(status)

    for answer in map(json.loads, OUTPUT.read_bytes().splitlines()):
        text = answer["response"]["body"]["choices"][0]["message"]["content"]
        print(f"{answer['custom_id']}: {' '.join(text.split())}")


if __name__ == "__main__":
    main()
