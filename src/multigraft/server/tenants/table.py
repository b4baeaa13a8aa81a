"""What one version of the `--tenants` file says."""

import difflib
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache

from yaml import MappingNode, Node

from multigraft.core.request import Tenant
from multigraft.errors import InvalidRequestError
from multigraft.server.client import Client, key_digest
from multigraft.server.tenants.nodes import compose, fault, is_null, items, line_of, pairs, text

MAX_NAME_CHARS = 128
MAX_PATTERNS = 1024  # of a tenant
MIN_WEIGHT, MAX_WEIGHT = 0.001, 1_000_000

_FIELDS = ("keys", "adapters", "weight", "max_concurrent_requests", "admin")
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DIGEST = re.compile(r"[0-9a-f]{64}", re.IGNORECASE)
_PREFIXED = re.compile(r"(text|sha-?256)[:=] *(.*)", re.IGNORECASE)


@dataclass
class TenantTable:
    clients: dict[str, Client] = field(default_factory=dict, repr=False)  # by their key's digest
    # The lines of digests that lack `sha256:`, and so may have been meant as keys.
    bare_digests: dict[str, int] = field(default_factory=dict, repr=False)
    num_tenants: int = 0


def parse_tenants(data: bytes) -> TenantTable:
    """An error names the line at fault, and quotes nothing."""
    try:
        return _Parser().table(compose(data))
    except RecursionError:
        raise InvalidRequestError("lists, mappings or `<<` nest too deeply") from None


class _Parser:
    def __init__(self) -> None:
        # Any number of aliases may lead to one node.
        self._fields, self._patterns = cache(self._read_fields), cache(_patterns)
        self._table = TenantTable()
        self._key_lines: dict[str, int] = {}

    def table(self, root: Node) -> TenantTable:
        tenants = None
        for name, key, value in pairs(root, "`tenants:`"):
            if name != "tenants":
                raise fault(key, "the top level holds only `tenants:`; indent each tenant under it")
            tenants = value
        if tenants is None:
            raise fault(root, "expected `tenants:`")
        entries = [*pairs(tenants, "NAME: {keys: [KEY]} for each tenant, or {} for none")]
        clients = [self._client(*entry) for entry in entries]
        total = sum(client.tenant.weight for client in clients)
        for client, (_, _, node) in zip(clients, entries, strict=True):
            for key in items(self._fields(node)["keys"]):
                self._add(key, replace(client, share=client.tenant.weight / total))
        self._table.num_tenants = len(clients)
        return self._table

    def _client(self, name: str, key: Node, node: Node) -> Client:
        if len(name) > MAX_NAME_CHARS:
            raise fault(key, f"a tenant's name may have {MAX_NAME_CHARS} characters")
        if name == "<<":
            raise fault(key, "`<<` merges only the fields of a tenant")
        if "keys" not in (fields := self._fields(node)):
            raise fault(key, "this tenant has no `keys`; write `keys: []` to shut it out")
        weight, admin, limit = map(fields.get, ("weight", "admin", "max_concurrent_requests"))
        return Client(
            tenant=Tenant(name, _weight(weight) if weight else 1.0),
            is_admin=_is_admin(admin) if admin else False,
            adapters=self._patterns(fields["adapters"]) if "adapters" in fields else (),
            max_concurrent_requests=_limit(limit) if limit else None,
        )

    def _read_fields(self, node: Node) -> dict[str, Node]:
        merged: dict[str, Node] = {}
        own = {}
        for name, key, value in pairs(node, "a tenant's fields, as in {keys: [KEY]}"):
            if name == "<<":
                for other in items(value):
                    merged = self._fields(other) | merged
            elif name not in _FIELDS:
                near = difflib.get_close_matches(name[:64].lower(), _FIELDS, 1)
                hint = f"did you mean `{near[0]}`?" if near else f"expected {', '.join(_FIELDS)}"
                raise fault(key, f"a tenant has no such field; {hint}")
            elif is_null(value):
                raise fault(key, f"`{name}` has no value")
            else:
                own[name] = value
        return merged | own

    def _add(self, node: Node, client: Client) -> None:
        digest, is_bare = _digest(node)
        if digest == key_digest(b""):
            raise fault(node, "this key is empty, or is the SHA-256 of an empty key")
        if digest in self._key_lines:
            raise fault(node, f"this key is also at line {self._key_lines[digest]}; give it once")
        self._key_lines[digest] = line_of(node)
        self._table.clients[digest] = replace(client, key_digest=digest)
        if is_bare:
            self._table.bare_digests[digest] = line_of(node)


def _digest(node: Node) -> tuple[str, bool]:
    """Return a key's digest, and whether it was written with nothing to say that it is one."""
    if isinstance(node, MappingNode) and len(node.value) == 1:  # `sha256: HEX`, with a space
        key = ":".join(text(part, "a key") for part in node.value[0])
        if not _PREFIXED.match(key):
            raise fault(node, "a key must be text; put it in quotes")
    else:
        key = text(node, "a key")
    if _DIGEST.fullmatch(key):
        return key.lower(), True
    if prefixed := _PREFIXED.fullmatch(key):
        kind, key = prefixed.groups()
        if kind.lower() != "text":
            if not _DIGEST.fullmatch(key):
                raise fault(node, "expected 64 hex digits after `sha256:`, and nothing else")
            return key.lower(), False
    elif " " in key:
        raise fault(node, "this key holds a space; put commas between keys, or write text:KEY")
    elif key.startswith(("$", "{{")):  # Anyone could guess a template's placeholder.
        raise fault(node, "variables are not expanded; write the key, or text:KEY if this is it")
    return key_digest(key.encode()), False


def _patterns(node: Node) -> tuple[str, ...]:
    if len(nodes := items(node)) > MAX_PATTERNS:
        raise fault(node, f"`adapters` may have {MAX_PATTERNS:,} patterns; use * for many names")
    patterns = tuple(text(each, "a pattern") for each in nodes)
    for each, pattern in zip(nodes, patterns, strict=True):
        if pattern.startswith("!"):
            raise fault(each, "a pattern cannot exclude names; list those that the tenant may use")
        if pattern.endswith("/") or pattern.startswith("./"):
            raise fault(each, "a pattern matches names in /v1/models; for a folder, write NAME/*")
    return patterns


def _weight(node: Node) -> float:
    written = text(node, "`weight`")
    with suppress(ValueError):
        if MIN_WEIGHT <= float(written) <= MAX_WEIGHT:
            return float(written)
    raise fault(node, f"`weight` must be a number from {MIN_WEIGHT} to {MAX_WEIGHT}")


def _limit(node: Node) -> int:
    written = text(node, "`max_concurrent_requests`")
    with suppress(ValueError):
        if int(written) > 0:
            return int(written)
    raise fault(node, "`max_concurrent_requests` must be 1 or more; leave it out for no limit")


def _is_admin(node: Node) -> bool:
    if (is_admin := _FLAGS.get(text(node, "`admin`").lower())) is None:
        raise fault(node, "`admin` must be true or false")
    return is_admin
