"""The daemon's diagnostic log. Each record carries the fleet and machine that its task has bound.

The output is standard `logging` records, which `cli/diagnostics.py` formats.
The store, SSH and the clouds serve all fleets at once, and log to the standard logger directly.
"""

import logging

import structlog

log: structlog.stdlib.BoundLogger = structlog.wrap_logger(
    logging.getLogger("fleetwatch"),
    processors=[
        structlog.contextvars.merge_contextvars,
        structlog.stdlib.PositionalArgumentsFormatter(),
        structlog.stdlib.render_to_log_kwargs,
    ],
    wrapper_class=structlog.stdlib.BoundLogger,
)
