"""The errors that multigraft raises. A message says what was found and what would work."""


class MultigraftError(Exception):
    """The root of every error that multigraft raises."""


class InvalidRequestError(MultigraftError, ValueError):
    """A prompt, a parameter or an option cannot be served as given."""


class AdapterError(InvalidRequestError):
    """An adapter is missing, damaged, made for another model or not supported."""


class ModelError(MultigraftError):
    """The base model is missing, damaged, too large or not supported."""


class GenerationError(MultigraftError):
    """A request failed while it ran. Other requests are unharmed."""


class ServerError(MultigraftError):
    """A server that was called is out of reach, has failed or does not grant access."""


class OverloadedError(MultigraftError):
    """The engine cannot take more work now. Try again later."""


class EngineClosedError(MultigraftError):
    """The engine was closed, or lost its device."""
