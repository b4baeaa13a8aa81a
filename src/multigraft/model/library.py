"""Import transformers, which is slow to import and so is left until it is needed."""

import logging
from importlib import import_module
from typing import Any


def import_transformers(module: str = "transformers") -> Any:
    """transformers or a module of it, without its needless advice to install PyTorch."""

    def keep(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(keep)
    try:
        return import_module(module)
    finally:
        logger.removeFilter(keep)
