"""Carries a failed check past the engine, which would take an Exception for a fault."""

from functools import wraps


class Broken(BaseException):
    pass


def escapes(method):
    @wraps(method)
    def guarded(*arguments):
        try:
            return method(*arguments)
        except Exception as error:
            raise Broken from error

    return guarded
