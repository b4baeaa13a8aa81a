"""What a user does on the page, and what the server answers without it."""

import re
from urllib.parse import urlencode

from playwright.sync_api import expect

KEY = "sésame"
MARKUP = "<img src=x onerror=alert(1)>"
ENDED = re.compile("^(Done|Cut off)$")

expect.set_options(timeout=30_000)


def picks(*models):
    return "#" + urlencode([("model", model) for model in models])


def give_key(page, key=KEY):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(f"{key}\n")


def pick(page, name):
    page.get_by_label("Search models").fill(name)
    page.keyboard.press("Enter")


def ask(page, prompt, max_tokens):
    page.get_by_label("Max tokens").fill(str(max_tokens))
    page.get_by_label("Prompt", exact=True).fill(prompt)
    page.get_by_role("button", name="Run").click()


def follow_up(page, text):
    page.get_by_label("Follow-up").fill(text)
    page.get_by_role("button", name="Send").click()


def answers(page, num_columns):
    """Each column's answers, once all have ended."""
    expect(page.locator(".state")).to_have_text([ENDED] * num_columns)
    return [each.locator(".text").all_text_contents() for each in page.get_by_role("article").all()]


def completion(server, prompt, max_tokens, model=None):
    body = {"model": model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
    return server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]


def chat(server, model, questions, max_tokens, system=None, **fields):
    """The answers to the questions, asked in turn."""
    messages, replies = [{"role": "system", "content": system}] if system else [], []
    for question in questions:
        messages.append({"role": "user", "content": question})
        body = {"model": model, "messages": messages, "max_tokens": max_tokens, "temperature": 0}
        response = server.http.post("/v1/chat/completions", json=body | fields)
        replies.append(response.json()["choices"][0]["message"]["content"])
        messages.append({"role": "assistant", "content": replies[-1]})
    return replies
