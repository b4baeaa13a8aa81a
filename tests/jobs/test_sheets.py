"""`multigraft batch` on a spreadsheet."""

import csv
import json
import shutil
from itertools import compress

import pytest
from transformers import AutoTokenizer

from multigraft import LLM, SamplingParams
from tests.jobs import rig
from tests.pooling.making import classifier

PROMPTS = ["- one\ntwo", "Três, or; four"]
INPUT = '\ufeffid;Prompt;=note\r\n1;"- one\r\ntwo";-3,5\r\n2;;@x\r\n3;"Três, or; four";\r\n'
CUT = " [cut off at token 3]"


class Sheet:
    def __init__(self, folder, model):
        self.source, self.target, self.model = folder / "in.csv", folder / "out.csv", model
        self.journal = folder / "out.csv.job" / "answers.jsonl"
        self.source.write_bytes(INPUT.encode())

    def run(self, *flags):
        files = "-i", self.source, "-o", self.target
        return rig.batch(*files, "--model", self.model, "--max-tokens", 3, *flags)

    def rows(self):
        with self.target.open(encoding="utf-8-sig", newline="") as file:
            return [*csv.reader(file, delimiter=";")]

    def refuses(self, reason, *flags):
        before = self.target.read_bytes(), self.journal.read_bytes()
        assert reason in self.run(*flags)
        assert (self.target.read_bytes(), self.journal.read_bytes()) == before


@pytest.fixture
def sheet(tmp_path, tiny_model):
    return Sheet(tmp_path, tiny_model)


def test_each_adapter_gets_a_column_and_a_broken_one_fails_alone(sheet, make_adapter, tmp_path):
    folder = tmp_path / "adapters"
    for seed in (2, 10):
        make_adapter(sheet.model, seed=seed, path=folder / f"step-{seed}")
    (folder / "step-10" / "adapter_model.safetensors").write_bytes(b"")
    labels = ["low", "mid", "top"]
    made = classifier(sheet.model, tmp_path / "kind", labels)
    ending = sheet.run("--adapter-dir", folder, "--adapter", made.path, "--system", "Be brief.")
    assert "2 of 6 cells failed" in ending
    assert "on line 2, for step-10" in ending
    with LLM(str(sheet.model), device="cpu", num_threads=1) as llm:
        system = {"role": "system", "content": "Be brief."}
        chats = [[system, {"role": "user", "content": text}] for text in PROMPTS]
        params = SamplingParams(max_tokens=3, temperature=0)
        outputs = llm.chat(chats, params, lora_request=str(folder / "step-2"), use_tqdm=False)
        kinds = [labels[made(llm.get_tokenizer().encode(text)).argmax()] for text in PROMPTS]
    texts = [each.outputs[0].text + CUT for each in outputs]
    header, first, empty, last = sheet.rows()
    assert header == ["id", "Prompt", "'=note", "kind", "step-2", "step-10"]
    assert first[:5] == ["1", "'- one\ntwo", "-3,5", kinds[0], texts[0]]
    assert empty == ["2", "", "'@x", "", "", ""]
    assert last[:5] == ["3", PROMPTS[1], "", kinds[1], texts[1]]
    assert first[5].startswith("[failed: ")
    assert sheet.target.read_bytes().startswith(b"\xef\xbb\xbf")


def test_a_cell_has_every_label_that_holds_or_every_score(sheet, tmp_path):
    labels = [*"abcdefgh"]
    several = classifier(
        sheet.model, tmp_path / "several", labels, problem_type="multi_label_classification"
    )
    scores = classifier(sheet.model, tmp_path / "scores", 2, problem_type="regression")
    assert sheet.run("--adapter", several.path, "--adapter", scores.path, "--dtype", "float32") == 0
    tokenizer = AutoTokenizer.from_pretrained(sheet.model)
    for text, row in zip(PROMPTS, sheet.rows()[1::2], strict=True):
        tokens = tokenizer.encode(text)
        holding = [*compress(labels, several(tokens) > 0)]
        assert 1 < len(holding) < len(labels)
        assert row[3] == ", ".join(holding)
        assert json.loads(row[4]) == pytest.approx(scores(tokens), abs=1e-4)


def test_the_name_of_the_output_decides_between_tabs_and_commas(sheet, tmp_path):
    (source := tmp_path / "in.tsv").write_text("n\tprompt\n1\ta,=1+1\n", encoding="utf-16")
    sheet.source = source
    assert sheet.run() == 0
    assert sheet.target.read_bytes().startswith('\ufeff"n","prompt","base"\r\n"1","a,='.encode())
    sheet.source, sheet.target = sheet.target, tmp_path / "out.tsv"
    assert sheet.run() == 0
    assert sheet.target.read_bytes().startswith('\ufeff"n"\t"prompt"\t'.encode())


def test_a_file_of_requests_is_one_under_any_name(sheet, tmp_path, caplog):
    lines = [rig.request(number) | {"text": "a note"} for number in (1, 2)]
    begun, model = tmp_path / "out.jsonl", ("--model", sheet.model)
    assert rig.batch("-i", rig.write(sheet.source, lines[:1]), "-o", begun, *model) == 0
    kept = begun.rename(sheet.target).read_bytes()
    assert rig.batch("-i", rig.write(sheet.source, lines), "-o", sheet.target, *model) == 0
    assert sheet.target.read_bytes().startswith(kept)
    assert [line["custom_id"] for line in rig.read(sheet.target)] == [1, 2]
    assert "gets JSON Lines and is no table" in caplog.text

    rig.write(sheet.source, [{"custom_id": 1, "prompt": "A row"}])
    sheet.target = tmp_path / "table.csv"
    assert sheet.run() == 0
    assert b'"custom_id","prompt","base"' in sheet.target.read_bytes()


def test_it_resumes_and_never_mixes_answers(sheet, make_adapter, tmp_path):
    adapter = "--adapter", make_adapter(sheet.model, path=tmp_path / "a")
    assert sheet.run(*adapter) == 0
    whole, (kept, torn) = sheet.target.read_bytes(), sheet.journal.read_bytes().splitlines(True)
    sheet.target.unlink()
    sheet.journal.write_bytes(kept + torn[:40])
    assert sheet.run(*adapter) == 0
    assert sheet.target.read_bytes() == whole
    assert sheet.journal.read_bytes().startswith(kept)

    sheet.refuses("have changed since", *adapter, "--temperature", 1)
    sheet.refuses("have changed since")
    sheet.source.write_bytes(INPUT.replace("four", "five").encode())
    sheet.refuses("an answer to line 5 of", *adapter)
    sheet.source.write_bytes(("Title\n" + INPUT[1:].replace("@x", "new")).encode())
    assert sheet.run(*adapter) == 0
    assert sheet.rows()[2][2] == "new"
    shutil.rmtree(adapter[1])
    make_adapter(sheet.model, seed=1, path=adapter[1])
    sheet.refuses("the adapter 'a' has changed", *adapter)


def test_an_output_is_the_same_prompts_as_an_input_and_its_edits_are_safe(sheet, tmp_path):
    assert sheet.run("--raw") == 0
    first = sheet.rows()
    sheet.source = sheet.target.rename(tmp_path / "again.csv")
    answers = sheet.journal.read_bytes()
    assert sheet.run("--raw") == 0
    assert sheet.journal.read_bytes() == answers
    assert sheet.rows() == [[*first[0], "base (2)"], *([*row, row[-1]] for row in first[1:])]

    sheet.target.write_text("my ratings")
    sheet.refuses("has changed since this job wrote it", "--raw")
    assert sheet.run("--raw", "--overwrite") == 0
    assert sheet.rows()[0][-1] == "base (2)"


def test_what_is_refused_leaves_no_file(sheet, tmp_path):
    sheet.target.write_text("mine")
    assert "was not written by this job" in sheet.run()
    assert "no column 'q', only 'id', 'Prompt'" in sheet.run("--prompt-column", "q")
    assert "temperature" in sheet.run("--temperature=-1")
    sheet.target = tmp_path / "out.jsonl"
    assert "ends in .csv" in sheet.run()
    (link := tmp_path / "link.csv").symlink_to(sheet.source)
    sheet.target = link
    assert "is the input" in sheet.run("--overwrite")
    assert "are for a table" in rig.batch("-i", "in.jsonl", "-o", "out.jsonl", "--system", "S")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["in.csv", "link.csv", "out.csv"]
    assert (sheet.source.read_bytes(), (tmp_path / "out.csv").read_text()) == (
        INPUT.encode(),
        "mine",
    )
