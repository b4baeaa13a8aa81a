"""Push an adapter to a running server, list its versions there and roll it back."""

import os
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, Self

from multigraft.api.lora_request import LoRARequest
from multigraft.entrypoints.rollouts.endpoint import Endpoint
from multigraft.entrypoints.rollouts.files import Contents, folder_contents, live_contents
from multigraft.errors import AdapterError, InvalidRequestError, OverloadedError, ServerError
from multigraft.lora.history.history import VersionInfo, require_pushable
from multigraft.lora.source.hub import source_text
from multigraft.utils import checks

_CONNECT_SECONDS, _SILENT_SECONDS = 10.0, 600.0
_PUSH = "push_lora_adapter"


@dataclass(frozen=True)
class Rollout:
    """The version that a name serves after a push or a rollback."""

    lora_name: str
    model: str  # NAME@DIGEST, which a request may name
    digest: str
    previous: str | None  # the digest of the version that served before
    warnings: list[str]

    @classmethod
    def of(cls, response: dict[str, Any]) -> Self:
        return cls(*(response[field.name] for field in fields(cls)))


def push(
    source: Any,
    name: str,
    server: str,
    api_key: str | None = None,
    tokenizer: object = None,
    *,
    use_tqdm: bool = False,
) -> Rollout:
    """Upload an adapter to a running server, which checks it and serves it as `name`.

    `source` is a folder, a GGUF file, a hub id, a URL, a live PeftModel or (config, state_dict).
    Without `api_key`, VLLM_API_KEY is used.
    """
    return RolloutClient(server, api_key).push(source, name, tokenizer, use_tqdm)


class RolloutClient:
    def __init__(self, server: str, api_key: str | None) -> None:
        self._endpoint = Endpoint(server)
        key = os.environ.get("VLLM_API_KEY", "") if api_key is None else api_key
        if not isinstance(key, str) or not (key := key.strip()).isprintable():
            raise InvalidRequestError("the API key is not one line of text")
        self._headers = {b"Authorization": f"Bearer {key}".encode()} if key else {}

    def push(self, source: Any, name: str, tokenizer: object, use_tqdm: bool) -> Rollout:
        from tqdm import tqdm

        if not isinstance(name, str):
            raise checks.refuse("name", name, "a string")
        require_pushable(name)
        query = {"lora_name": name}
        if isinstance(source, str | os.PathLike | LoRARequest):
            contents = folder_contents(source_text(source), tokenizer)
        else:
            base = self._call("GET", _PUSH, "vocab_size", params=query)
            ends = frozenset(base["eos_token_ids"])
            contents = live_contents(source, tokenizer, base["vocab_size"], ends)
        form = _Form(contents)
        # httpx reads no response until it has sent the whole body, so it would show a refusal late.
        self._call("GET", _PUSH, "vocab_size", params=query | {"num_bytes": form.size})
        with tqdm(
            total=form.size, unit="B", unit_scale=True, leave=False, disable=not use_tqdm
        ) as progress:

            def body() -> Iterator[bytes]:
                for chunk in form.chunks():
                    yield chunk
                    progress.update(len(chunk))

            return Rollout.of(
                self._call("PUT", _PUSH, "digest", form.headers, params=query, content=body())
            )

    def versions(self, name: str) -> list[VersionInfo]:
        found = self._call("GET", "lora_adapter_versions", "versions", params={"lora_name": name})
        return [VersionInfo(*map(each.get, VersionInfo._fields)) for each in found["versions"]]

    def roll_back(self, name: str, digest: str | None) -> Rollout:
        body = {"lora_name": name, "digest": digest}
        return Rollout.of(self._call("POST", "rollback_lora_adapter", "digest", json=body))

    def _call(
        self,
        method: str,
        route: str,
        expected_key: str,
        headers: dict[bytes, bytes] | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """Nothing is retried, since a second rollback would go back two versions."""
        import httpx2

        try:
            with self._endpoint.open() as http:
                response = http.request(
                    *(method, f"{self._endpoint.url}/v1/{route}"),
                    headers=self._headers | (headers or {}),
                    timeout=httpx2.Timeout(_SILENT_SECONDS, connect=_CONNECT_SECONDS),
                    **options,
                )
        except (httpx2.InvalidURL, UnicodeError) as error:
            raise InvalidRequestError(f"the server's URL or the name is bad: {error}") from None
        except httpx2.HTTPError as error:
            is_unsent = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
            advice = (
                self._endpoint.advice()
                if is_unsent or method == "GET"
                else "multigraft versions shows whether it made the change"
            )
            raise ServerError(f"the server did not answer ({error}); {advice}") from None
        try:
            answer = response.json()
        except ValueError:
            answer = None
        status = response.status_code
        match answer:
            case dict() if status == 200 and expected_key in answer:
                return answer
            case {"error": {"message": str(message)}} if message != response.reason_phrase:
                if status in (429, 503):
                    raise OverloadedError(message)
                raise (AdapterError if status in (400, 404, 413) else ServerError)(message)
        raise ServerError(
            f"/v1/{route} gave {status} {response.reason_phrase}; check that the URL is that of a "
            "multigraft server with this route, and that any proxy lets the request through"
        )


class _Form:
    """A multipart body that stays unfinished if its files change, so the server keeps none."""

    def __init__(self, contents: Contents) -> None:
        self._contents, boundary = contents, uuid.uuid4().hex
        self._heads = [
            f'--{boundary}\r\nContent-Disposition: form-data; name="file"; filename="{file.name}"'
            "\r\nContent-Type: application/octet-stream\r\n\r\n".encode()
            for file in contents.files
        ]
        self._end = f"--{boundary}--\r\n".encode()
        self.size = sum(map(len, [*self._heads, self._end]))
        self.size += sum(file.size + len(b"\r\n") for file in contents.files)
        self.headers = {
            b"Content-Type": f"multipart/form-data; boundary={boundary}".encode(),
            b"Content-Length": str(self.size).encode(),
        }

    def chunks(self) -> Iterator[bytes]:
        for head, file in zip(self._heads, self._contents.files, strict=True):
            yield head
            yield from file.chunks()
            yield b"\r\n"
        self._contents.confirm()
        yield self._end
