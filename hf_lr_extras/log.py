"""The package's logger. Its few lines show by default, on the first process only."""

import logging
import os
import sys


class _Console(logging.Handler):
    """Writes above any progress bar, unless the application has set up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            from tqdm import tqdm

            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)


logger = logging.getLogger("hf_lr_extras")
logger.addHandler(_Console())
logger.addFilter(lambda record: os.environ.get("RANK", "0") in ("0", "-1"))
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
