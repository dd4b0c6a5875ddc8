"""Words that every layer must use alike."""


def remedy_word(remedy: str, cloud: str | None) -> str:
    """A remedy as its user knows it. A static host's redeploy runs the user's `move` command."""
    return "move" if (remedy, cloud) == ("redeploy", "static") else remedy
