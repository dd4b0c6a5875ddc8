"""The daemon's diagnostics. Each carries the fleet and the machine that its task has bound.

They leave as standard records, so nothing here is configured: `cli/diagnostics.py` words them.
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
