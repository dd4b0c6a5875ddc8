"""The adapters' way to keep secrets out of messages. SSH shares it, so it lives a layer down."""

from fleetwatch.model.redaction import keep_secret, redacted

__all__ = ["keep_secret", "redacted"]
