"""Extract a record and pick a label, with answers that always parse.

python examples/structured_outputs.py
"""

from typing import Literal

from pydantic import BaseModel, Field

from multigraft import LLM, SamplingParams

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "Maria is 34 years old and works as a teacher. She loves her job."


class Person(BaseModel, extra="forbid"):
    name: str = Field(max_length=30)
    age: int = Field(ge=0, le=120)
    job: Literal["teacher", "doctor", "farmer"]


def ask(llm: LLM, question: str, form: object) -> str:
    params = SamplingParams(temperature=0, max_tokens=100, structured_outputs=form)
    [output] = llm.chat(
        [{"role": "user", "content": f"{TEXT}\n{question}"}], params, use_tqdm=False
    )
    return output.outputs[0].text


def main() -> None:
    with LLM(BASE_MODEL) as llm:
        print(repr(Person.model_validate_json(ask(llm, "Describe her in JSON.", Person))))
        print(ask(llm, "Is she happy or sad?", {"choice": ["happy", "sad"]}))
        print(ask(llm, "How old is she?", {"regex": r"\d{1,3} years"}))


if __name__ == "__main__":
    main()
