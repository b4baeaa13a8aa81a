"""The checked values of the server's flags. `flags.read_settings` makes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from multigraft.server.http.settings import HttpSettings
from multigraft.server.openai.flags import ChatOptions
from multigraft.text.tool_calls.formats import OutputFormats


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    names: Sequence[str] = ()  # of the base; by default the model's own
    key_digests: Sequence[str] = field(default=(), repr=False)  # of the API keys
    tenants_file: Path | None = None
    allowed_hosts: Sequence[str] = ()  # patterns; without any, the Host header is not checked
    http: HttpSettings = field(default_factory=HttpSettings)
    chat_template: str | None = None
    chat: ChatOptions = field(default_factory=ChatOptions)
    formats: OutputFormats = field(default_factory=OutputFormats)  # that override the template's
    adapters: Mapping[str, str] = field(default_factory=dict)  # folders, hub ids or URLs
    adapter_dir: Path | str | None = None  # Text is an object store's URL.
    allows_updates: bool = False
    max_upload_bytes: int = 4 << 30
    max_adapter_versions: int = 5
    has_generate_route: bool = False
    is_batch_job: bool = False  # Its requests then start in order, as those of one call do.
    is_replica: bool = False  # Its ingress then reads `tenants_file`, and says who is calling.
    log_format: str = "text"
    otlp: tuple[str, str] | None = None  # the endpoint for traces, and its protocol
    logs_prompts: bool = False
    max_log_len: int = 1000  # characters of a prompt
    max_num_queued_reqs: int = 8192  # so that the largest request leaves room for others
    response_store_bytes: int | None = None  # `ResponseStore` chooses by the requests' memory
    response_store_seconds: int = 3600

    @property
    def needs_key(self) -> bool:
        return bool(self.key_digests or self.tenants_file)
