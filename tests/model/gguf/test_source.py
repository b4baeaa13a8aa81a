"""The names by which users give a GGUF model, on disk and against a mock hub."""

import pytest
from huggingface_hub import constants

from multigraft.errors import ModelError
from multigraft.model.files.hub import Hub
from multigraft.model.gguf.source import find_gguf, looks_like_gguf
from tests.model.gguf.writing import write
from tests.model.mock_hub import mock_hub

NAME = "owner/tiny-GGUF"
SHARDS = [f"Q8_0/tiny-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
RELEASE = [
    *SHARDS,
    *("config.json", "README.md", "imatrix_unsloth.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf"),
    *("mtp-tiny-Q4_K_M.gguf", "tiny-BF16.gguf", "tiny-F16.gguf", "tiny-f16.IQ4_XS.gguf"),
    *("tiny-IQ4_NL-imatrix.gguf", "tiny-Q4_0.gguf", "tiny-Q4_0_4_4.gguf", "tiny-Q4_K_M.gguf"),
    *("tiny-Q4_K_S.gguf", "tiny-UD-Q4_K_M.gguf", "tiny-UD-Q4_K_XL.gguf", "tiny_q5_k_m.GGUF"),
    *("tiny-Q6_K-00001-of-00002.gguf", "tiny-Q6_K-00002-of-00002.gguf", "tiny-Q6_K.gguf"),
]
TAGS = {
    "Q4_K_M": "tiny-Q4_K_M.gguf",
    "q4_k_m": "tiny-Q4_K_M.gguf",
    "UD-Q4_K_M": "tiny-UD-Q4_K_M.gguf",
    "UD-Q4_K_XL": "tiny-UD-Q4_K_XL.gguf",
    "Q4_K_XL": "tiny-UD-Q4_K_XL.gguf",
    "Q4_0": "tiny-Q4_0.gguf",
    "F16": "tiny-F16.gguf",
    "IQ4_XS": "tiny-f16.IQ4_XS.gguf",
    "IQ4_NL": "tiny-IQ4_NL-imatrix.gguf",
    "Q5_K_M": "tiny_q5_k_m.GGUF",
    "Q6_K": "tiny-Q6_K.gguf",
    "tiny-Q4_K_S.gguf": "tiny-Q4_K_S.gguf",
    "Q8_0": SHARDS[0],
}


def find(source, revision=None):
    return find_gguf(str(source), Hub(), revision)


def fill(folder, names):
    for name in names:
        kind = next((k for k in ("mmproj", "imatrix") if name.startswith(k)), "model")
        kind = "adapter" if "style" in name else kind
        write(folder / name, metadata={"general.type": kind, "general.name": name})
    return folder


@pytest.fixture
def remote(offline, tmp_path):
    with mock_hub(tmp_path / "cache") as hub:
        hub.push(NAME, fill(tmp_path / "release", RELEASE))
        yield hub


def test_file_by_its_suffix_or_its_first_bytes(tmp_path, monkeypatch):
    monkeypatch.chdir(fill(tmp_path, ["M.GGUF", "sha256-1f", "a:b.gguf"]))
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "link.gguf").symlink_to("sha256-1f")
    for name in ("M.GGUF", "sha256-1f", "a:b.gguf", "link.gguf", "absent.gguf"):
        assert find(name) == find(f"~/{name}") == tmp_path / name
    (tmp_path / "model.safetensors").write_text("weights")
    assert find("model.safetensors") is find("./absent") is find("a\0" * 999) is None
    with pytest.raises(ModelError, match="without ':Q4_0'"):
        find("M.GGUF:Q4_0")


def test_folder_with_one_model(tmp_path):
    fill(tmp_path, ["mmproj.gguf", "imatrix.gguf", "style.gguf", "._a.gguf", "config.json"])
    assert find(fill(tmp_path, ["a.gguf", "mtp-a.gguf"])) == tmp_path / "a.gguf"
    (tmp_path / "b.gguf").write_text("version https://git-lfs")
    with pytest.raises(ModelError, match=r"has 2 GGUF models.*: 'a.gguf', 'b.gguf'$"):
        find(tmp_path)
    assert find(fill(tmp_path, ["model.safetensors"])) is None
    assert find(f"{tmp_path}:a") == tmp_path / "a.gguf"


def test_words_that_may_name_a_model(tmp_path):
    assert not any(map(looks_like_gguf, [str(tmp_path), "sk:secret", "a\0" * 999, ""]))
    fill(tmp_path, ["a.gguf", "sha256-1f"])
    words = str(tmp_path), f"{tmp_path}:a", f"{tmp_path}/sha256-1f", "a.gguf", f"{NAME}:Q4_0"
    assert all(map(looks_like_gguf, words))


def test_folder_with_shards_in_a_subfolder(tmp_path):
    assert find(tmp_path) is None
    assert find(fill(tmp_path, SHARDS)) == tmp_path / SHARDS[0]


@pytest.mark.parametrize(("tag", "file"), TAGS.items())
def test_tag_names_one_model_and_only_that_is_fetched(remote, tmp_path, tag, file):
    assert find(f"{tmp_path}/release:{tag}") == tmp_path / "release" / file
    path = find(f"{NAME}:{tag}")
    assert path.as_posix().endswith(f"/{file}") and path.is_file()
    assert remote.downloads == (set(SHARDS) if file in SHARDS else {file})


@pytest.mark.parametrize("tag", ["Q4_K", "Q4_XS", "Q4", "F32"])
def test_tag_that_the_release_lacks(remote, tag):
    with pytest.raises(ModelError, match=f"no GGUF model for '{tag}'.*'tiny-Q4_K_M.gguf'"):
        find(f"{NAME}:{tag}")
    assert not remote.downloads


def test_tag_of_two_models(remote, tmp_path):
    remote.push(NAME, fill(tmp_path / "release", ["large-Q4_0.gguf"]))
    with pytest.raises(ModelError, match=r"2 GGUF models for 'Q4_0'.*'large-Q4_0.gguf', 'tiny-Q4"):
        find(f"{NAME}:Q4_0")


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (RELEASE, "tiny-Q4_K_M.gguf"),
        (["a-F16.gguf", "a-Q8_0.gguf"], "a-Q8_0.gguf"),
        (["imatrix.gguf", "lora-Q8_0.gguf", "mmproj-Q8_0.gguf", "x.gguf", "y.gguf"], "x.gguf"),
        (["a-Q4_K_M.gguf", "config.json", "model-00001-of-00002.safetensors"], None),
        (["a-Q4_K_M.gguf", "adapter_config.json"], None),
    ],
)
def test_repository_alone(remote, tmp_path, names, chosen):
    remote.push("owner/other.gguf", fill(tmp_path / "other", names))
    path = find("owner/other.gguf")
    assert (path and path.name) == chosen
    assert remote.downloads == {chosen} - {None}


def test_file_in_a_repository(remote):
    assert find(f"{NAME}/{SHARDS[1]}").is_file()
    assert remote.downloads == set(SHARDS)
    with pytest.raises(ModelError, match=r"has no .?absent.gguf"):
        find(f"{NAME}/absent.gguf")


def test_revision(remote, tmp_path):
    remote.push(NAME, fill(tmp_path / "old", ["old-Q4_0.gguf"]), "v1")
    assert find(f"{NAME}:Q4_0", "v1").name == "old-Q4_0.gguf"


@pytest.mark.parametrize("fault", [None, "stall", 503])
def test_cached_files_stand_in_for_the_hub(remote, monkeypatch, fault):
    sources = f"{NAME}:Q8_0", f"{NAME}/tiny-F16.gguf", NAME
    paths = list(map(find, sources))
    remote.fail(fault)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", not fault)
    assert list(map(find, sources)) == paths
    assert len(remote.requests) == (len(sources) if fault else 0)
    with pytest.raises(ModelError, match="could not be fetched"):
        find(f"{NAME}:Q4_0")


def test_repository_that_is_not_there(remote):
    with pytest.raises(ModelError, match="was not found on the Hugging Face hub"):
        find("owner/absent:Q4_0")
