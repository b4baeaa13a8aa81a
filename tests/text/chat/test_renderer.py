"""A template from an adapter or a caller renders as in transformers, and cannot run away."""

import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from multigraft.errors import InvalidRequestError, OverloadedError
from multigraft.text.chat.renderer import Renderer
from multigraft.text.sandbox import process as sandbox
from multigraft.text.tokenizer import Tokenizer
from multigraft.utils.tenant_threads import current_tenant
from tests.engine.rig import until

CHAT = [{"role": "user", "content": "Hi"}]
ECHO = "{{ messages[0].content }}"
ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
TIME, MEMORY = "ran for more than", "MiB of memory"
DOUBLING = (
    "{% set n = namespace(x=START) %}{% for _ in range(99) %}{% set n.x = STEP %}{% endfor %}"
)
RUNAWAYS = {
    "loops": (ENDLESS, TIME),
    "range": ("{% for a in range(10**12) %}{% endfor %}", "Range too big"),
    "recursion": ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
    "branching": (
        "{% macro f(n) %}{% if n %}{{ f(n-1) }}{{ f(n-1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        TIME,
    ),
    "nesting": ("{{ " + "(" * 9999 + " }}", "RecursionError"),
    "product": ("{{ 'a' * 10**11 }}", MEMORY),
    "list": ("{{ messages * 10**10 }}", MEMORY),
    "power": ("{{ 9 ** (9 ** 9) }}", TIME),
    "center": ("{{ 'a' | center(10**10) }}", MEMORY),
    "indent": ("{{ messages | tojson(indent=10**10) }}", MEMORY),
    "format": ("{{ '%9999999999s' % 'a' }}", MEMORY),
    "method": ("{{ 'a'.ljust(10**10) }}", MEMORY),
    "doubling": (DOUBLING.replace("START", "'a'").replace("STEP", "n.x ~ n.x"), MEMORY),
    "hash": (DOUBLING.replace("START", "1").replace("STEP", "(n.x, n.x)") + "{{ {n.x: 1} }}", TIME),
    "output": ("{{ messages[0].content * 3 * 10**6 }}", "4,194,304 characters"),
    "message": ("{{ raise_exception('a' * 10**6) }}", "aaa"),
}
# What the templates of Llama 3, Qwen, Mistral and Gemma rely on.
FEATURES = """{{ bos_token }}{{ strftime_now('%Y') | length }}{{ documents }}
{% set seen = namespace(count=0) %}
{% macro show(call) %}{{ call.name }}({{ call.arguments | tojson }}){% endmacro %}
{% for tool in tools or [] %}{{ tool | tojson(indent=2) }}{% endfor %}
{{ messages | selectattr('role', 'equalto', 'system') | map(attribute='content') | join }}
{% for message in messages | rejectattr('role', 'equalto', 'system') %}
    {% if message.tool_calls is defined %}{{ show(message.tool_calls[0].function) }}{% continue %}
    {% endif %}
    {% set seen.count = seen.count + 1 %}
    {% generation %}{{ message.content | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{{ seen.count }}{{ mood }}{% if add_generation_prompt %}>{% endif %}"""


def adapter_tokenizer(base, template):
    return Tokenizer(base.path).with_template(template)


def worker(tokenizer):
    return tokenizer._renderer._idle[-1]._worker.process


@pytest.fixture(scope="module")
def frugal(fallback):
    """Its memory limit is low, to keep the tests quick."""
    tokenizer = Tokenizer(fallback.path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sandbox, "MAX_BYTES", 64 << 20)
        tokenizer.render_chat(CHAT, chat_template=ECHO)
    yield tokenizer
    tokenizer.close()


@pytest.mark.parametrize("name", RUNAWAYS)
def test_runaway_fails_alone(frugal, name):
    template, said = RUNAWAYS[name]
    with pytest.raises(InvalidRequestError, match=said) as caught:
        frugal.render_chat(CHAT, chat_template=template)
    assert len(str(caught.value)) < 2000
    assert frugal.render_chat(CHAT, chat_template=ECHO) == "Hi"


def test_compiled_templates_leave_room_for_the_next(frugal):
    for number in range(12):  # Each keeps a constant of 6 MB.
        hoarder = f"{{% if not messages %}}{{{{ 'a' * 6 * 10**6 }}}}{{% endif %}}{number}"
        assert frugal.render_chat(CHAT, chat_template=hoarder + ECHO) == f"{number}Hi"


def test_threads_get_their_own_text(frugal):
    def echo(text):
        return frugal.render_chat([{"role": "user", "content": text}], chat_template=ECHO)

    texts = [f"{number}\n\ud800é" * number**3 for number in range(40)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(echo, texts)) == texts


def test_no_queue_forms_behind_a_runaway(frugal):
    def attempt(template):
        try:
            return frugal.render_chat(CHAT, chat_template=template)
        except (InvalidRequestError, OverloadedError) as error:
            return type(error)

    assert attempt(ENDLESS) is InvalidRequestError
    with ThreadPoolExecutor(8) as pool:
        *ends, last = pool.map(attempt, [*[ENDLESS] * 7, ECHO])
    assert (set(ends), last) == ({InvalidRequestError, OverloadedError}, "Hi")


def test_tenants_take_turns_at_a_template(monkeypatch):
    renderer, order, released = Renderer(100), [], threading.Event()
    template = renderer.template(ECHO)

    def ask(*_):
        order.append(current_tenant.get())
        assert released.wait(60)
        return {"text": ""}

    def render(tenant):
        current_tenant.set(tenant)
        renderer.render(template, {})

    monkeypatch.setattr(sandbox.Sandbox, "ask", ask)
    with ThreadPoolExecutor(10) as pool:
        for count, tenant in enumerate("a" * 8 + "bb", 1):
            pool.submit(render, tenant)
            until(lambda count=count: len(renderer._waiters) == count)
        released.set()
    assert "".join(order) == "abab" + "a" * 6


def test_an_adapters_template_renders_as_in_transformers(smollm):
    def weather(city: str):
        """Looks outside.

        Args:
            city: Where.
        """

    tokenizer = adapter_tokenizer(smollm, FEATURES)
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "<Åre>"}}}
    chat = [
        {"role": "system", "content": "Be brief."},
        *CHAT,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": json.dumps({"sky": "☀"})},
        {"role": "assistant", "content": "It is "},
    ]
    for options in (
        {"add_generation_prompt": True},
        {"add_generation_prompt": True, "tools": [weather, {"name": "é", "sizes": (1, 2.5)}]},
        {"add_generation_prompt": False, "continue_final_message": True},
    ):
        variables = {"mood": {1: (None,)}, "bos_token": "^"}
        expected = tokenizer.hf.apply_chat_template(chat, tokenize=False, **options, **variables)
        assert tokenizer.render_chat(chat, chat_template_kwargs=variables, **options) == expected

    process = worker(tokenizer)
    del tokenizer
    assert process.returncode == 0


def test_only_the_bases_template_runs_in_this_process(smollm):
    same = adapter_tokenizer(smollm, smollm.chat_template)
    assert same.render_chat(CHAT) == smollm.render_chat(CHAT)
    assert not same._renderer._idle


def test_a_killed_process_is_replaced(fallback):
    template = f"{{% if tools %}}{ENDLESS}{{% endif %}}{ECHO}"
    tokenizer = adapter_tokenizer(fallback, template)
    assert tokenizer.render_chat(CHAT) == "Hi"
    process = worker(tokenizer)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    with pytest.raises(InvalidRequestError, match="ran for more than 1 s"):
        tokenizer.render_chat(CHAT, tools=[{}])
    assert tokenizer.render_chat(CHAT) == "Hi"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_has_a_process_of_its_own(frugal):
    inherited = worker(frugal)
    if not (child := os.fork()):
        try:
            is_right = frugal.render_chat(CHAT, chat_template=ECHO) == "Hi"
            is_right &= worker(frugal) is not inherited
            frugal.close()
            os._exit(0 if is_right else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert frugal.render_chat(CHAT, chat_template=ECHO) == "Hi"
    assert worker(frugal) is inherited
