"""`--env-file`."""

from io import StringIO

from dotenv import dotenv_values
from dotenv.parser import parse_stream

from glaunch.config.layer import Layer, SourcedValue
from glaunch.encoding import read_text
from glaunch.errors import UsageError


def env_file_layer(path: str) -> Layer:
    text, layer = read_text(path, "env file"), Layer()
    for entry in parse_stream(StringIO(text)):
        # The line is not quoted, since it may hold a secret.
        if entry.error:
            written = entry.original.string
            line = entry.original.line + written[: len(written) - len(written.lstrip())].count("\n")
            raise UsageError(
                f"{path}, line {line}: expected NAME=VALUE. Quote a value that has spaces or spans lines."
            )
    for name, value in dotenv_values(stream=StringIO(text)).items():
        if value is not None:
            layer.add_variable(SourcedValue(value, name, path))
    return layer
