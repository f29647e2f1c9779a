"""Safe terminal output."""


def sanitize_terminal_text(text: str) -> str:
    """Replace non-printable characters with `?`, so that untrusted text cannot inject escapes."""
    return "".join(character if character.isprintable() else "?" for character in text)
