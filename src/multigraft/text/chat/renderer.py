"""Render untrusted chat templates in a few sandbox processes, which all templates share.

Jinja's sandbox limits neither time nor memory, and counting steps in this process would not do: one
call of a filter, an operator or a string's method can take any amount of both, even in compiling.
"""

import pickle
import threading
from base64 import b64decode
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from multigraft.errors import InvalidRequestError, OverloadedError
from multigraft.text.sandbox.process import MAX_BYTES, MAX_SECONDS, LimitError, Sandbox
from multigraft.utils.fork import after_fork
from multigraft.utils.tenant_threads import current_tenant

MAX_PROCESSES = 3
_SLOW_SECONDS = 0.2  # An ordinary chat renders in under a millisecond.
_WORK = Path(__file__).with_name("render_work.py")
_LIMITS = {
    "time": f"ran for more than {MAX_SECONDS:g} s",
    "memory": f"took more than {MAX_BYTES >> 20} MiB of memory",
}


def template_failure(kind: str, message: object) -> InvalidRequestError:
    return InvalidRequestError(
        f"The chat template failed ({kind}: {message}). Change `messages`, "
        "`tools` or `chat_template_kwargs` to suit it, or pass another `chat_template`."
    )


@dataclass(eq=False)
class Template:
    """What the renderer has learnt of a template. It lasts as long as a tokenizer holds it."""

    source: str
    bytecode: bytes = b""  # only ever loaded in a sandbox, and only for this template
    is_new: bool = True
    was_slow: bool = False  # on its last chat
    passed_limit: bool = False  # on its last chat


@dataclass(eq=False)
class _Waiter:
    template: Template
    tenant: str


class Renderer:
    """Safe from any thread. Another process starts only when slow chats hold all the others.

    A template uses one process at a time. Slow templates share one process between them, and new
    ones never take the last, so a template that is known to be quick finds a process.
    Tenants take turns.
    """

    def __init__(self, max_chars: int) -> None:
        self._max_chars = max_chars
        self._templates = WeakValueDictionary[str, Template]()
        self._reset()
        after_fork(self._reset)

    def template(self, source: str) -> Template:
        with self._changed:
            return self._templates.setdefault(source, Template(source))

    def render(self, template: Template, options: Mapping[str, Any]) -> str:
        """What transformers' `apply_chat_template` gives for these arguments."""
        request = pickle.dumps(options)
        with self._sandbox(_Waiter(template, current_tenant.get())) as sandbox:
            reply = self._ask(sandbox, template, request)
        return _text_of(reply)

    def close(self) -> None:
        """End every process, once the chats that are being rendered have ended."""
        with self._changed:
            self._changed.wait_for(lambda: not self._busy)
            while self._idle:
                self._idle.pop().close()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._idle: list[Sandbox] = []
        self._busy: dict[Template, Sandbox] = {}
        self._waiters: list[_Waiter] = []  # those that render too, in the order of their turns

    @contextmanager
    def _sandbox(self, waiter: _Waiter) -> Iterator[Sandbox]:
        template, sandbox = waiter.template, None
        try:
            with self._changed:
                self._join(waiter)
                while not (sandbox := self._free_sandbox(waiter)):
                    self._changed.wait(_SLOW_SECONDS)
                self._busy[template] = sandbox
                self._changed.notify_all()  # Another process may be idle.
            yield sandbox
        finally:
            with self._changed:
                if sandbox:
                    self._idle.append(self._busy.pop(template))
                others = (each for each in self._waiters if each is not waiter)
                self._waiters = sorted(others, key=lambda each: each.tenant == waiter.tenant)
                self._changed.notify_all()

    def _join(self, waiter: _Waiter) -> None:
        # A queue behind a template that runs away would take up all of a tenant's threads.
        if waiter.template.passed_limit and any(
            (each.template, each.tenant) == (waiter.template, waiter.tenant)
            for each in self._waiters
        ):
            raise OverloadedError(
                "The chat template passed a limit on its last chat, and is busy with another. "
                "Try again, or mend the template."
            )
        self._waiters.append(waiter)

    def _may_start(self, template: Template) -> bool:
        if template in self._busy:
            return False
        if template.was_slow and any(each.was_slow for each in self._busy):
            return False
        num_doubtful = sum(each.is_new or each.was_slow for each in self._busy)
        return not (template.is_new or template.was_slow) or num_doubtful < MAX_PROCESSES - 1

    def _free_sandbox(self, waiter: _Waiter) -> Sandbox | None:
        first = next((each for each in self._waiters if self._may_start(each.template)), None)
        if first is not waiter:
            return None
        if self._idle:
            return self._idle.pop()
        are_held = all(each.request_seconds() > _SLOW_SECONDS for each in self._busy.values())
        if are_held and len(self._busy) < MAX_PROCESSES:
            return Sandbox(_WORK, "for the chat template")
        return None

    def _ask(self, sandbox: Sandbox, template: Template, request: bytes) -> dict[str, Any]:
        try:
            reply = sandbox.ask(self._max_chars, (request, template.bytecode))
        except LimitError as error:
            reply = {"limit": _LIMITS.get(error.kind, "ended the process that ran it")}
        if "bytecode" in reply:
            template.bytecode = b64decode(reply["bytecode"])
        template.is_new, template.passed_limit = False, "limit" in reply
        template.was_slow = template.passed_limit or sandbox.last_seconds > _SLOW_SECONDS
        return reply


def _text_of(reply: Mapping[str, Any]) -> str:
    if "text" in reply:
        return str(reply["text"])
    if "limit" in reply:
        raise InvalidRequestError(
            f"The chat template {reply['limit']}, and was stopped. "
            "Send a shorter chat, or mend the template."
        )
    from jinja2 import TemplateSyntaxError

    is_syntax = reply["error"] in ("TemplateSyntaxError", "TemplateAssertionError")
    cause = TemplateSyntaxError(reply["message"], reply["line"]) if is_syntax else None
    raise template_failure(reply["error"], reply["message"]) from cause
