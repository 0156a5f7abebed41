"""Text as the operating system takes it."""

import os


def as_bytes(text: str) -> bytes:
    """Like `os.fsencode`, but in an ASCII locale a config file's text stays the UTF-8 that it was."""
    try:
        return os.fsencode(text)
    except UnicodeEncodeError:
        return text.encode(errors="surrogatepass")
