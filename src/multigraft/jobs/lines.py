"""One line of the input."""

import hashlib
import json
import re
from typing import Any, NamedTuple, cast

from multigraft.errors import InvalidRequestError
from multigraft.jobs.providers.bodies import from_mistral, translate
from multigraft.server.errors import to_json
from multigraft.server.generation.image_parts import has_images
from multigraft.server.http.base64_strings import Base64Strings, split_base64
from multigraft.server.http.body_limits import MAX_BODY_BYTES, MAX_JSON_BYTES
from multigraft.server.pooling.paths import (
    CLASSIFY_PATH,
    EMBEDDINGS_PATH,
    POOLING_PATH,
    POOLING_PATHS,
    RERANK_PATHS,
    SCORE_PATHS,
)
from multigraft.utils import checks

MAX_LINE_BYTES = MAX_BODY_BYTES + (1 << 16)  # with room for the fields around the body
_MAX_JSON_BYTES = MAX_JSON_BYTES + (1 << 16)
MAX_ID_CHARS = 1024
CHAT_URL, COMPLETIONS_URL = "/v1/chat/completions", "/v1/completions"

CustomId = str | int

# Azure's paths have no version, and Zhipu's have another.
_URL = re.compile(
    r"/?(?:openai/)?(?:v\d+/)?"
    r"(chat/completions|completions|messages|responses|embeddings|classify|score|rerank|pooling)/?",
    re.I | re.A,
)
_MESSAGES_URL, _RESPONSES_URL = "/v1/messages", "/v1/responses"
_URLS = (
    *(CHAT_URL, COMPLETIONS_URL, _RESPONSES_URL, _MESSAGES_URL),
    *(EMBEDDINGS_PATH, CLASSIFY_PATH, SCORE_PATHS[0], RERANK_PATHS[0], POOLING_PATH),
)
# OpenAI's names come first, and then those of Anthropic, Bedrock and Google.
_BODY_KEYS = ("body", "params", "modelInput", "request")
_ID_KEYS = ("custom_id", "recordId", "key")
_ID_IS_OPTIONAL = frozenset({"modelInput", "request"})
# Other keys beside the body are the author's notes, but these are meant to change the answer.
_BODY_FIELDS = ("model", "generationConfig", "generation_config")


class Line(NamedTuple):
    """A request, or the `problem` with one."""

    number: int
    custom_id: CustomId | None
    url: str
    body: dict[str, Any]
    digest: str  # of the request, however its JSON is spaced and escaped
    problem: str | None = None

    @property
    def model(self) -> str:
        name = self.body.get("model")
        return name if isinstance(name, str) else ""

    @property
    def blend(self) -> list[str]:
        weights = self.body.get("lora_weights")
        return [*weights] if isinstance(weights, dict) else []

    @property
    def has_images(self) -> bool:
        return has_images(self.body.get("messages")) or has_images(self.body.get("input"))


def parse(number: int, data: bytes) -> Line | None:
    """Parse one line of the input, or return None for an empty row."""
    custom_id = None
    try:
        if (fields := _fields(data)) is None:
            return None
        key = next((key for key in _BODY_KEYS if key in fields), "body")
        custom_id = _custom_id(fields, f"line-{number}" if key in _ID_IS_OPTIONAL else None)
        return Line(number, custom_id, *_request(fields, key))
    except InvalidRequestError as error:
        return bad_line(number, custom_id, str(error))
    except RecursionError:
        return bad_line(number, custom_id, "its JSON nests too deeply; flatten it")


def bad_line(number: int, custom_id: CustomId | None, problem: str) -> Line:
    return Line(number, custom_id, "", {}, _digest(problem), problem)


def _fields(data: bytes) -> dict[str, Any] | None:
    if len(data) > MAX_LINE_BYTES:
        raise InvalidRequestError(f"it is over the limit of {MAX_LINE_BYTES:,} bytes; shorten it")
    images = Base64Strings()
    if len(data) > _MAX_JSON_BYTES:
        if (parts := split_base64(data, _MAX_JSON_BYTES)) is None:
            raise InvalidRequestError(
                f"apart from images' base64, it is over the limit of {_MAX_JSON_BYTES:,} bytes; "
                "shorten it"
            )
        data, images = parts
    try:
        if not (text := data.decode("utf-8-sig").rstrip()):
            return None
        fields = images.loads(text)
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise InvalidRequestError(f"it has the byte {byte:#04x}; save it in UTF-8") from None
    except json.JSONDecodeError as error:
        raise InvalidRequestError(
            f"it is not valid JSON ({error.msg}: character {error.pos + 1}); "
            "expected one whole object on each line"
        ) from None
    except ValueError:
        raise InvalidRequestError("it has an integer of thousands of digits; shorten it") from None
    if not isinstance(fields, dict):
        raise checks.refuse("it", fields, "an object with custom_id, method, url and body")
    return fields


def _custom_id(fields: dict[str, Any], default: str | None) -> CustomId:
    key = next((key for key in _ID_KEYS if key in fields), "custom_id")
    value = fields.get(key, default)
    is_id = isinstance(value, str | int) and not isinstance(value, bool)
    if not is_id or not 0 < len(str(value)) <= MAX_ID_CHARS:
        raise checks.refuse(
            key, value, f"an integer, or a string of 1 to {MAX_ID_CHARS:,} characters"
        )
    return cast(CustomId, value)


def _request(fields: dict[str, Any], key: str) -> tuple[str, dict[str, Any], str]:
    """The url, the body as the server takes it, and a digest that no translation changes."""
    if (method := fields.get("method")) is not None:
        checks.choice("method", method, ["post"])
    url = _url(fields.get("url"))
    if not isinstance(given := fields.get(key), dict):
        raise checks.refuse(key, given, f"an object, as it is sent to {url or CHAT_URL}")
    for name in _BODY_FIELDS:
        if fields.get(name) and name not in given:
            raise InvalidRequestError(f"{name} has no effect beside {key}; move it inside")
    for name in ("stream", "stream_options"):  # A file takes whole answers.
        given.pop(name, None)
    if key == "body" and url in (_RESPONSES_URL, *POOLING_PATHS):
        return url, given, _digest([url, given])
    if key == "body" and url == _MESSAGES_URL:
        # Outputs are stored with the digest that this line had when it was sent as a chat.
        return url, given, _digest([CHAT_URL, given])
    if key != "body" or (not url and "system" in given):
        url, body = None, translate(given)
    else:
        body = from_mistral(given)
    url = url or (COMPLETIONS_URL if "prompt" in body and "messages" not in body else CHAT_URL)
    return url, body, _digest([url, given])


def _url(value: Any) -> str | None:
    if value is None or value in (CHAT_URL, COMPLETIONS_URL):
        return cast("str | None", value)
    if not (match := isinstance(value, str) and _URL.fullmatch(value)):
        raise checks.refuse("url", value, f"{', '.join(_URLS[:-1])} or {_URLS[-1]}")
    return next(url for url in _URLS if url.removeprefix("/v1") == f"/{match[1].lower()}")


def _digest(content: object) -> str:
    # Keys are not sorted: the order of a schema's properties decides that of the answer's.
    return hashlib.sha256(to_json(content)).hexdigest()[:16]
