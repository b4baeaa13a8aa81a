"""Import transformers, which is slow to import and so is left until it is needed."""

import logging
from typing import Any


def import_transformers() -> Any:
    """The transformers module, without its advice to install PyTorch, which is not needed."""

    def keep(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(keep)
    try:
        import transformers
    finally:
        logger.removeFilter(keep)
    return transformers
