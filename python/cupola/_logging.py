"""Sends the messages of the C++ library, and of the package, to the logger named "cupola"."""

import logging

from cupola import _C

logger = logging.getLogger("cupola")


class _UnlessHandledElsewhere(logging.StreamHandler):  # type: ignore[type-arg]
    """Falls silent once the program has set up handlers of its own, so that no message shows twice."""

    def emit(self, record: logging.LogRecord) -> None:
        if logger.handlers == [self] and not (logger.propagate and logging.getLogger().handlers):
            super().emit(record)


def start() -> None:
    _C.set_log_sink(logger.log)
    level = _C.wanted_log_level()
    if level is not None:
        handler = _UnlessHandledElsewhere()
        handler.setFormatter(logging.Formatter("%(name)s: %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(level)
