from fleetwatch.model.text import plain


class SshError(Exception):
    """No command could be run. `code` is a finding code."""

    def __init__(self, code: str, message: str, *, answered: bool = False) -> None:
        super().__init__(plain(message))
        self.code = code
        self.answered = answered
