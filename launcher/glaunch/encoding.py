"""Between text and the bytes of files and the operating system."""

import codecs
import os

# UTF-32 comes first because its little-endian mark starts with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decoded(data: bytes) -> str:
    """A file's text with plain newlines, however an editor or a Windows shell saved it.

    Bytes that are not UTF-8 become lone surrogates. Broken UTF-16 raises `UnicodeError`.
    """
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding is None and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    text = data.decode(encoding) if encoding else data.decode("utf-8", "surrogateescape")
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def as_bytes(text: str) -> bytes:
    """Like `os.fsencode`, but in an ASCII locale a config file's text stays the UTF-8 that it was."""
    try:
        return os.fsencode(text)
    except UnicodeEncodeError:
        return text.encode(errors="surrogatepass")
