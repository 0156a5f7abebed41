"""Recognising secrets by their names, and keeping them out of whatever glaunch prints or stores."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

MASK = "***"

# Shorter values turn up in ordinary output by chance, where masking them would damage it.
_SHORTEST_TRACKED = 8
_SECRET_ENDINGS = ("token", "secret", "password", "passwd", "passphrase", "apikey", "accesskey", "secretkey")
_SECRET_WORDS = frozenset({"key", "credential", "credentials", "auth", "authorization", "cookie", "webhook"})
_SECRET_LAST_WORDS = frozenset({"pass", "pat", "ak", "sk", "pwd"})
# In machine learning, most things called "token" or "key" are no secret.
_HARMLESS_WORDS = frozenset(
    {"bos", "eos", "pad", "unk", "sep", "cls", "mask", "per", "max", "num", "len", "length", "dim", "size"}
    | {"file", "path", "dir", "sock", "label", "text", "input", "output", "metric", "sort", "forward"}
)
_URL_LOGIN = r"(?<=://)(?:[^/\s:@]*:)?([^/\s]+)@"


def looks_secret(name: str) -> bool:
    """Whether a variable, flag or key of this name is likely to hold a credential."""
    words = name.lower().replace("-", "_").replace(".", "_").strip("_").split("_")
    if any(word.endswith(_SECRET_ENDINGS[1:]) for word in words):
        return words[-1] not in ("file", "path", "dir")
    if _HARMLESS_WORDS.intersection(words):
        return False
    # `--token-type` is about tokens, while `HF_TOKEN_PROD` is one.
    telling = words[-1:] if name.startswith("-") else words
    is_named_so = any(word.endswith("token") or word in _SECRET_WORDS for word in telling)
    return is_named_so or (len(words) > 1 and words[-1] in _SECRET_LAST_WORDS)


def masked(name: str, value: Any) -> Any:
    """`value` with its secrets masked, at any depth. `name` is what it is stored under."""
    if isinstance(value, Mapping):
        return {key: masked(str(key), item) for key, item in value.items()}
    if value is None or value == "" or isinstance(value, bool):
        return value
    if looks_secret(name):
        return MASK
    if isinstance(value, list | tuple):
        if all(isinstance(item, str) for item in value):
            return masked_words(value)
        return [masked("", item) for item in value]
    return _masked_logins(value) if isinstance(value, str) else value


def masked_words(words: Sequence[str]) -> list[str]:
    """A command line with the values of `--token X`, `--token=X` and `TOKEN=X` masked."""
    result = list(words)
    for index, start in _secret_positions(words):
        result[index] = words[index][:start] + MASK
    return [_masked_logins(word) for word in result]


def secret_values(environment: Mapping[str, str], words: Sequence[str]) -> set[str]:
    """The secrets that a worker is given, to be masked wherever it prints them."""
    found = {value for name, value in environment.items() if looks_secret(name)}
    found.update(words[index][start:] for index, start in _secret_positions(words))
    for text in (*environment.values(), *words):
        if "@" in text:
            found.update(re.findall(_URL_LOGIN, text))
    return {value for value in found if len(value) >= _SHORTEST_TRACKED and not os.path.exists(value)}


def scrubbed(value: Any, secrets: Iterable[str]) -> Any:
    """JSON-like data with each of the known `secrets` masked wherever it stands."""
    if isinstance(value, str):
        for secret in sorted(secrets, key=len, reverse=True):
            value = value.replace(secret, MASK)
    elif isinstance(value, Mapping):
        return {key: scrubbed(item, secrets) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        return [scrubbed(item, secrets) for item in value]
    return value


def _secret_positions(words: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Each word that ends in a secret, and where in the word the secret starts."""
    for index, word in enumerate(words):
        parts = word.split("=", 2)
        # The second part is a name too in `--env=HF_TOKEN=...`.
        for count, name in enumerate(parts[:-1], 1):
            if " " not in name and looks_secret(name):
                yield index, len("=".join(parts[:count])) + 1
                break
        else:
            flag = words[index - 1] if index else ""
            if flag.startswith("-") and "=" not in flag and not word.startswith("--") and looks_secret(flag):
                yield index, 0


def _masked_logins(text: str) -> str:
    if "@" not in text:
        return text
    return re.sub(_URL_LOGIN, lambda login: login[0].removesuffix(f"{login[1]}@") + f"{MASK}@", text)
