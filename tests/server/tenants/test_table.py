"""The `--tenants` file as people write it."""

import random
from dataclasses import replace

import pytest

from multigraft.core.request import Tenant
from multigraft.errors import InvalidRequestError
from multigraft.server.client import Client, key_digest
from multigraft.server.tenants import table
from multigraft.server.tenants.table import parse_tenants

DIGEST = key_digest(b"SECRET")
FILE = """\
tenants:
  acmé: {keys: [SECRET-1], adapters: ["acme-*"], weight: 3, max_concurrent_requests: 64}
  staff:
    keys:
      - SECRET-2
    adapters: "*"
    admin: true
"""


def one(fields):
    [client] = parse_tenants(f"tenants:\n  a: {{{fields}}}".encode()).clients.values()
    return client


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\xa0 # a note\n\n"])
def test_each_way_to_save_it_gives_the_same_clients(encoding, newline):
    mark = "\ufeff" if "16" in encoding else ""
    clients = parse_tenants((mark + FILE.replace("\n", newline)).encode(encoding)).clients
    acme = Client(tenant=Tenant("acmé", 3), share=0.75, is_admin=False, adapters=("acme-*",))
    assert [*clients.values()] == [
        replace(acme, key_digest=key_digest(b"SECRET-1"), max_concurrent_requests=64),
        Client(tenant=Tenant("staff", 1), share=0.25, key_digest=key_digest(b"SECRET-2")),
    ]


@pytest.mark.parametrize(
    ("written", "key"),
    [
        *((each, each) for each in ("0123", "no", "1e3", "1_0", "12:30", "2030-01-01", "sésame")),
        *((each, "SECRET") for each in (DIGEST, DIGEST.upper(), f"sha256:{DIGEST}", "' SECRET '")),
        *((f"{prefix}{DIGEST.upper()}", "SECRET") for prefix in ("sha256: ", "SHA-256:")),
        (f"text:{DIGEST}", DIGEST),
        ("'text:$a b'", "$a b"),
        ("'null'", "null"),
    ],
)
def test_a_key_is_read_as_written(written, key):
    assert one(f"keys: [{written}]").key_digest == key_digest(key.encode())


def test_the_defaults_allow_only_the_base():
    client = one("keys: k")
    assert (client.is_admin, client.adapters, client.may_use("a")) == (False, (), False)
    assert not one("keys: k, admin: 'false'").is_admin


def test_patterns_match_whole_names_in_their_case():
    client = one("keys: k, adapters: [acme-*, team/*, 007, 'v[12]']")
    assert all(map(client.may_use, ["acme-", "acme-a/run/5", "team/a", "007", "v1"]))
    assert not any(map(client.may_use, ["acme", "Acme-a", "x/acme-a", "team", "7", "007\n", "v3"]))


def test_fields_can_be_merged():
    text = (
        b"tenants:\n  no: &a {keys: [], weight: 2, admin: yes}\n  1: {<<: *a, keys: k, admin: no}"
    )
    [client] = parse_tenants(text).clients.values()
    assert (client.tenant, client.is_admin, client.share) == (Tenant("1", 2), False, 0.5)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("b: {keys: [k], adapters: [*]}", "needs quotes"),
        ("b: {keys: [k], adapters: *-sql}", "needs quotes"),
        ("b: {keys: [*SECRET]}", "needs quotes"),
        ("b: {keys: [@SECRET]}", "needs quotes"),
        ("```", "code fence"),
        ("b: {keys: [!SECRET!x y]}", "not valid YAML"),
        ("b: {keys: [SECRET}", "expected ',' or ']'"),
        ("\tb: {keys: [SECRET]}", "a tab"),
        ("b: {keys: [\0SECRET]}", "control character"),
        ("b: {keys: [\udce9SECRET]}", "not UTF-8"),
        ("b: {keys: [!ENV SECRET]}", "must be text"),
        ("b: {keys: [[SECRET]]}", "must be text"),
        ("b: {keys: [SECRET: x]}", "must be text"),
        ("b: {keys: [“SECRET”]}", "curly quotes"),
        ("b: {keys: [SECRET\u200b]}", "cannot be printed"),
        ("b: {keys: [SECRET SECRET]}", "a space"),
        ("b: {keys: 'SECRET,SECRET'}", "brackets"),
        ("b: {keys: ['${SECRET}']}", "not expanded"),
        ("b: {keys: ['']}", "empty"),
        ("b: {keys: [null]}", "empty"),
        ("b: {keys: ['text:']}", "empty"),
        (f"b: {{keys: [{key_digest(b'')}]}}", "an empty key"),
        (f"b: {{keys: [sha256:{DIGEST[1:]}]}}", "64 hex digits"),
        (f"b: {{keys: [sha256:{DIGEST}]}}", "also at line 2"),
        ("a: {keys: [k]}", "also at line 2"),
        ("b: {keys: [k], keys: [l]}", "also at line 3"),
        ("b: {keys: k, SECRET}", "no such field"),
        ("b: {keys: k, Adapter: x}", "did you mean `adapters`"),
        ("b: {keys: k, adapters: }", "no value"),
        ("b: {keys: k, adapters: ['*', '!x']}", "cannot exclude"),
        ("b: {keys: k, adapters: [x/]}", "NAME/*"),
        ("b: {adapters: [x]}", "no `keys`"),
        ("SECRET: b", "a tenant's fields"),
        *((f"b: {{keys: k, weight: {w}}}", "`weight`") for w in (0, -1, "nan", "1e999", "yes")),
        *((f"b: {{keys: k, max_concurrent_requests: {n}}}", "1 or more") for n in (0, 1.5, "no")),
        ("b: {keys: k, admin: maybe}", "true or false"),
    ],
)
def test_a_fault_gives_its_line_and_cause_and_no_key(line, cause):
    with pytest.raises(InvalidRequestError, match=r"^line 3\b") as caught:
        parse_tenants(f"tenants:\n  a: {{keys: SECRET}}\n  {line}".encode(errors="surrogateescape"))
    assert cause in str(caught.value)
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        *("", "# a note", "{}", "[]", "tenants:", "tenants: []", "a: {keys: k}", "[" * 900),
        *("tenants: {}\n---\ntenants: {}", "tenants: {a: &a {<<: *a}}", '"\\UFFFFFFFF"'),
    ],
    ids=lambda text: text[:20],
)
def test_what_is_no_table_is_refused(text):
    with pytest.raises(InvalidRequestError):
        parse_tenants(text.encode())


def test_aliases_are_read_once(monkeypatch):
    lines = ["tenants:", "  t0: &t0 {keys: [], adapters: [a, b, c]}"]
    lines += [f"  t{n + 1}: &t{n + 1} {{<<: [*t{n}, *t{n}, *t{n}]}}" for n in range(8)]
    calls, real = [], table.items
    monkeypatch.setattr(table, "items", lambda node: calls.append(node) or real(node))
    assert parse_tenants("\n".join(lines).encode()).num_tenants == 9
    assert len(calls) <= 2 * 9


def test_a_mistyped_file_raises_nothing_else_and_quotes_no_key():
    rng, num_refused = random.Random(0), 0
    for _ in range(300):
        at = rng.choice([rng.randrange(len(FILE)), FILE.index("SECRET-1"), FILE.index("SECRET-2")])
        text = FILE[:at] + rng.choice("!&*%@`|>?:-,[]{}'\"\\#\t\n ") + FILE[at + rng.randrange(2) :]
        try:
            parse_tenants(text.encode())
        except InvalidRequestError as error:
            assert str(error).startswith("line ") and "ECRET" not in str(error)
            num_refused += 1
    assert num_refused > 100
