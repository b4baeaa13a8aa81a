"""Pictures as each protocol sends them."""

import base64
import io

from tests.images.making import picture

QUESTION = "what is that"


def png(seed=0):
    picture(seed).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def encoded(data):
    return base64.b64encode(data).decode()


def data_url(data):
    return f"data:image/png;base64,{encoded(data)}"


def user(*parts):
    return [{"role": "user", "content": [*parts]}]


def text_part(text=QUESTION):
    return {"type": "text", "text": text}


def chat_part(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "high"}}


def input_part(url):
    return {"type": "input_image", "image_url": url, "detail": "high"}


def block(data):
    source = {"type": "base64", "media_type": "image/png", "data": encoded(data)}
    return {"type": "image", "source": source}
