"""A fault in a Rust library is a BaseException, which would pass every handler of a request."""

from collections.abc import Iterator
from contextlib import contextmanager

from multigraft.errors import InvalidRequestError


@contextmanager
def explained_panics() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # The class cannot be imported.
            raise
        raise InvalidRequestError(
            f"the tokenizer failed on this request ({error}); check its tokenizer.json"
        ) from None
