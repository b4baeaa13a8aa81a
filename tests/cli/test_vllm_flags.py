"""vLLM's command lines: the table of flags, their spellings, and `--config`."""

import gc
import pickle
import re
import shlex
import sys
from dataclasses import fields, replace
from importlib.metadata import version
from pathlib import Path

import pytest

from multigraft.api.engine_config import EngineConfig
from multigraft.api.options.vllm_flags import HONOURED, TABLE
from multigraft.api.options.vllm_options import FLAGS, flags_in
from multigraft.cli import serve
from multigraft.cli.main import build_app, main, own_flags
from multigraft.cli.vllm_flags import normalize
from multigraft.errors import InvalidRequestError
from multigraft.server.telemetry.logs import format as log_format

OWN = own_flags(build_app(), "serve")
DOCS = Path(__file__).parents[2] / "docs/flags.md"


def words(line):
    return normalize(shlex.split(line), OWN).words


@pytest.fixture
def command(monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["multigraft", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code

    return run


@pytest.fixture
def opened(monkeypatch, command):
    """Gives the options and settings with which `serve` would start its engine."""

    def run(*arguments):
        monkeypatch.setattr(log_format, "configure_log", lambda *_: None)  # for caplog's sake
        monkeypatch.setattr(gc, "disable", lambda: None)
        monkeypatch.setattr(serve, "open_app", lambda *given: sys.exit([*given]))
        ending = command("serve", *arguments, "--port", 0)
        assert isinstance(ending, list), ending
        return EngineConfig(**ending[0]), ending[1]

    return run


def test_the_table_has_each_flag_once_and_honours_those_that_serve_has():
    entries = [flag.spelling for row in TABLE for flag in flags_in(row)]
    assert len(entries) == len({*entries}) == sum(len(" ".join(row[2:]).split()) for row in TABLE)
    translated = {"--config", "--data-parallel-size"}
    for flag in FLAGS.values():
        assert (flag.verdict is HONOURED) == (flag.spelling in {*OWN, *translated}), flag.spelling
    for name in FLAGS.keys() & {option.name for option in fields(EngineConfig)}:
        assert FLAGS[name].is_of_engine


def test_the_docs_have_the_table():
    written, heading = [], None
    for line in DOCS.read_text().splitlines():
        if line.startswith("## "):
            heading = line[3:].lower()
        elif line.startswith("| `") and heading in {row.verdict.value for row in TABLE}:
            names, note = line.strip("| ").split(" | ")
            written.append((heading, note.replace("`", ""), re.findall(r"`(.+?)`", names)))
    assert written == [
        (row.verdict.value, row.note, [*map(documented, flags_in(row))]) for row in TABLE
    ]


def documented(flag):
    neutral = ",".join(flag.neutral) if flag.verdict is not HONOURED else ""
    return flag.spelling + (neutral and f"={neutral}")


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("--api-key=a model", "--api-key=a model"),
        ("--api-key a b --port 1 model", "--api-key=a --api-key=b --port=1 model"),
        ("--enforce-eager model --api-key a b", "--enforce-eager model --api-key=a --api-key=b"),
        ("--api-key a b --model model", "--api-key=a --api-key=b --model=model"),
        ("--api-key a b -- model", "--api-key=a --api-key=b -- model"),
        ("--api-key a --api-key -b_", "--api-key=a --api-key=-b_"),
        ("model --api-key a -O3 -O 2 -O=1", "model --api-key=a"),
        ("--lora-modules a=b c=d", "--lora-modules=a=b --lora-modules=c=d"),
        ("""--lora-modules '[{"name":"a"}]'""", """'--lora-modules={"name": "a"}'"""),
        ("--cudagraph-capture-sizes 1 2 model", "model"),
        ("--model X --cudagraph-capture-sizes 1 2", "--model=X"),
        ("model --ignore-patterns a b -ep -asc 1 --enable-reasoning", "model"),
        ("--trust-remote-code model --swap_space=4", "model"),
        ("--swap-space 4 model --no-enable-lora --no-headless", "model"),
        ("--max_model_len -1 -- --enable-lora", "--max-model-len=-1 -- --enable-lora"),
        ("--max-num-seq 4 --tensor-parallel 2", "--max-num-seqs=4 --tensor-parallel-size=2"),
        ("--adapter-d a --no-enable-prefix", "--adapter-dir=a --no-enable-prefix-caching"),
        ("--enable-auto-tool-choice --no-enable-auto-tool-choice", ""),
        ("--enforce-eager=false --quantization None", "--no-enforce-eager"),
        ("--device-memory-utilization 0.5", "--gpu-memory-utilization=0.5"),
        ("-dp 1 -pp 1 -n 1 -r 0 --middleware ''", ""),
        ("-dp 4", "--replicas=4"),
        ("-O.level=3 -cc.mode 3 model -cc.custom_ops+ +a,b --ec-manager-config.a=0", "model"),
        (
            """--hf-overrides '{"a": {"b": 1}}' --hf_overrides.a.c 4k --hf-overrides.d+ x,y""",
            """'--hf-overrides={"a": {"b": 1, "c": 4000}, "d": ["x", "y"]}'""",
        ),
        ("-sc.revision 1234", """'--speculative-config={"revision": "1234"}'"""),
        (
            "--structured-outputs-config.backend x --structured-outputs-config.reasoning_parser y "
            "--structured-outputs-config.enable_in_reasoning=False",
            "--reasoning-parser=y",
        ),
    ],
)
def test_vllms_spelling_of_flags(given, wanted):
    assert words(given) == shlex.split(wanted)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("--max-modle-len=secret", "not a flag; the nearest is --max-model-len$"),
        ("--config a.yaml --config b.yaml", "given twice"),
        ("model '--api-key secret'", "^--api-key and its value are one .*--api-key=VALUE$"),
        ("model --api-key=a secret", "^the line has more than one MODEL; .*=B$"),
        ("--max-num 4", "may be any of .*--max-num-seqs"),
        ("--max-modle-len.a 4", "nearest is --max-model-len"),
        ("-pp 2", "--pipeline-parallel-size is '2'; expected 1, .*tensor_parallel_size"),
        ("--middleware a.b", "in a proxy"),
        ("--disable-sliding-window", "max_model_len"),
        ("--enforce-eager=maybe", "true or false"),
        ("--structured-outputs-config.disable_any_whitespace true", "disable_any_whitespace is"),
        ("--structured-outputs-config [", "a JSON object"),
        ("--allowed-media-domains a.com owner/name", "may be the model"),
    ],
)
def test_a_flag_that_cannot_be_served_is_refused(line, reason):
    with pytest.raises(InvalidRequestError, match=reason):
        words(line)


def test_a_replaced_flag_has_a_line_in_the_log(opened, tiny_model, caplog):
    opened(tiny_model, "--kv-cache-dtype", "fp8", "--tokenizer-mode", "auto")
    EngineConfig.from_options({"num_gpu_blocks_override": 7, "kv_cache_dtype": "auto"})
    assert [record.getMessage().split()[0] for record in caplog.records] == [
        "--kv-cache-dtype",
        "num_gpu_blocks_override",
    ]


@pytest.mark.parametrize(
    ("text", "size"),
    [("4k", 4000), ("1.5K", 1536), ("1.001k", 1001), ("200M", 200 << 20), ("auto", None)],
)
def test_sizes(opened, text, size):
    assert opened("model", "--max-model-len", text)[0].max_model_len == size
    assert EngineConfig(max_model_len=text).max_model_len == size


@pytest.mark.parametrize(
    "line",
    [
        """--limit-mm-per-prompt '{"image": 2, "video": 0}'""",
        """--limit-mm-per-prompt '{"image": {"count": 2, "width": 512}, "audio": {"count": 1}}'""",
        "--limit-mm-per-prompt image=2,audio=0",
        "--limit_mm_per_prompt=image=2",
        "--limit-mm-per-prompt.image 2 --limit-mm-per-prompt.video 0",
        "--limit-mm-per-prompt.image.count=2",
    ],
)
def test_spellings_of_the_limit_on_images(opened, line):
    config, _ = opened("model", *shlex.split(line))
    assert config == EngineConfig(model="model", limit_mm_per_prompt={"image": 2})
    assert config.max_images == 2


def test_options_for_images_in_a_file(opened, tmp_path):
    (file := tmp_path / "serve.yaml").write_text(
        "limit-mm-per-prompt:\n  image: 3\nallowed-media-domains: [B.example, a.example]\n"
        "allowed-local-media-path: ''\nmm-processor-cache-gb: 0\nlanguage-model-only: false\n"
        "mm-processor-kwargs: {size: {longest_edge: 512}}\nenable-tower-connector-lora: true\n"
        "media-io-kwargs: {video: {num_frames: 4}, image: {rgba_background_color: [0, 0, 9]}}\n"
    )
    config, _ = opened("model", "--config", file)
    assert (config.max_images, config.image_cache_bytes, config.no_images) == (3, 0, "")
    assert config.allowed_media_domains == ("a.example", "b.example")
    assert config.allowed_local_media_path is None
    assert config.processor_options == {"size": {"longest_edge": 512}}
    assert config.image_background == (0, 0, 9)
    assert {pickle.loads(pickle.dumps(config)), replace(config)} == {config}


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("--language-model-only", "language_model_only"),
        ("--limit-mm-per-prompt.image 0", "limit_mm_per_prompt"),
        ("--media-io-kwargs.image.image_mode L", "'image_mode'"),
    ],
)
def test_a_server_that_can_read_no_image_still_starts(opened, line, reason):
    assert reason in opened("model", *line.split())[0].no_images


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"limit_mm_per_prompt": {"image": -1}}, "image is -1"),
        ({"limit_mm_per_prompt": "image=two"}, "a JSON object"),
        ({"limit_mm_per_prompt": {"images": 1}}, "write it as 'image'"),
        ({"media_io_kwargs": {"image": {"rgba_background_color": "red"}}}, "red, green, blue"),
        ({"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 256]}}}, "0 to 255"),
        ({"allowed_media_domains": [1]}, "a string"),
        ({"mm_processor_cache_gb": -1}, "from 0"),
        ({"default_mm_loras": {"image": "a"}}, "name one in each request"),
    ],
)
def test_bad_options_for_images(options, reason):
    with pytest.raises(InvalidRequestError, match=reason):
        EngineConfig.from_options(options)


def test_the_command_line_replaces_a_files_values(tmp_path):
    (file := tmp_path / "serve.yaml").write_text(
        "model: café\nport: 1\napi_key: [a, b]\nserved-model-name:\n  - x\n  - y\nseed:\n"
        "enforce-eager: true\nenable-prefix-caching: false\ntrust-remote-code: true\n"
        "hf-overrides:\n  a: {b: null}\ncudagraph-capture-sizes: [1, 2]\n"
        "lora-modules:\n  - {name: n, path: p}\n",
        "utf-8-sig",
        newline="\r\n",
    )
    rest = [
        *("--served-model-name=x", "--served-model-name=y", "--enforce-eager"),
        *("--no-enable-prefix-caching", '--hf-overrides={"a": {"b": null}}'),
        '--lora-modules={"name": "n", "path": "p"}',
    ]
    first = ["--model=café", "--port=1", "--api-key=a", "--api-key=b"]
    assert words(f"--config {file}") == [*first, *rest]
    found = words(f"other --api-key c --config={file} --port 2")
    assert found == [*rest, "other", "--api-key=c", "--port=2"]


def test_a_files_names_and_keys_stay_as_written(tmp_path):
    (file := tmp_path / "serve.yaml").write_text(
        "api-key: [0123, 1_0]\nserved-model-name: 1.10\nrevision: 0777\nadapter: [a, b]"
    )
    assert words(f"--config {file}") == [
        *("--api-key=0123", "--api-key=1_0", "--served-model-name=1.10", "--revision=0777"),
        *("--adapter=a", "--adapter=b"),
    ]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"api-key:\n", "no value for api-key"),
        (b"api_key: []\n", "no value for api_key"),
        (b"api-key: false\n", "no value for api-key"),
        (b"api-k:\n", "no value for api-k"),
        (b"tenant: false\n", "no value for tenant"),
        (b"apikey:\n", "nearest is --api-key"),
        (b"{api-key:secret}", "one argument"),
        (b"port: 1\napi-key: 'secret\n", "not valid YAML.*line 3"),
        (b"api-key: caf\xe9 secret", "UTF-8"),
        (b"- secret", "does not map"),
        (b"prot: 1", "--prot is not a flag; the nearest is --port"),
        (b"port: true", "needs a value"),
        (b"config: other.yaml", "`config`"),
        (b"#" * 2**21, "over 1,048,576 bytes"),
        (None, "cannot be read"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused(tmp_path, content, reason):
    if content:
        (tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(InvalidRequestError, match=f"a.yaml.*{reason}") as caught:
        words(f"model --config {tmp_path}/a.yaml")
    assert "secret" not in str(caught.value)


def test_vllms_variables(opened, command, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_PORT", "tcp://127.0.0.1:8000")  # as Kubernetes sets for a service
    monkeypatch.setenv("VLLM_SKIP_MODEL_NAME_VALIDATION", "0")
    monkeypatch.setenv("VLLM_LORA_RESOLVER_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("VLLM_ENABLE_RESPONSES_API_STORE", "0")
    _, settings = opened("model")
    assert (settings.adapter_dir, settings.response_store_bytes) == (tmp_path, 0)
    monkeypatch.setenv("VLLM_MAX_N_SEQUENCES", "8")
    assert "VLLM_MAX_N_SEQUENCES is '8'" in command("serve", "model")


def test_an_adapters_folder_is_served_on_its_base(
    opened, command, tiny_model, make_adapter, tmp_path
):
    folder = make_adapter(tiny_model, path=tmp_path / "sql")
    for line in [f"{folder}/"], ["--adapter", folder], ["--adapter-dir", folder]:
        config, settings = opened(*line)
        assert (config.model, [*settings.adapters]) == (str(tiny_model), ["sql"])
    config, settings = opened(folder, "--served-model-name", "mine", "--model", "other")
    assert (config.model, settings.adapters, settings.names) == ("other", {"mine": str(folder)}, ())
    assert "named 'sql'" in command("serve", folder, "--adapter", "/elsewhere/sql")


def test_help_cuts_no_name(command, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    assert command("serve", "-h") == 0
    text = capsys.readouterr().out
    assert {*re.findall(r"--?[\w-]+", text)} >= OWN.keys()
    assert "…" not in text
    assert (command("--version"), capsys.readouterr().out) == (0, f"{version('multigraft')}\n")
