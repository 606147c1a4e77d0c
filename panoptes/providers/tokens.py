"""How many input tokens a request has, without any provider's tokenizer."""

from unicodedata import normalize

import msgspec

from panoptes.core.exchange import ModelRequest

_BYTES_PER_TOKEN = 4
_LIKELY_PER_MESSAGE = 4

_MOST_PER_MESSAGE = 16  # role markers
_MOST_PER_REQUEST = 128  # a chat template's own preamble
_MOST_PER_DEFINITION = 800  # the instructions that providers wrap around a schema or tools


def estimate_tokens(request: ModelRequest) -> int:
    """A likely count, for estimates and for reserving against a rate limit."""
    texts = _texts(request)
    size = sum(map(_size, texts)) + sum(map(len, _definitions(request)))
    return -(-size // _BYTES_PER_TOKEN) + _LIKELY_PER_MESSAGE * len(texts)


def most_tokens(request: ModelRequest) -> int:
    """A count that the bill cannot pass: no token is shorter than a byte."""
    # Some tokenizers normalise first, which can turn one character into eighteen.
    said = sum(
        max(_size(text), _size(normalize("NFKC", text))) + _MOST_PER_MESSAGE
        for text in _texts(request)
    )
    # A definition reaches the model spaced out, or rewritten as a type declaration.
    defined = sum(2 * len(json) + _MOST_PER_DEFINITION for json in _definitions(request))
    return said + defined + _MOST_PER_REQUEST


def _texts(request: ModelRequest) -> tuple[str, ...]:
    return (request.system, *request.messages) if request.system else request.messages


def _definitions(request: ModelRequest) -> list[bytes]:
    """The schema, and the options that are written into the prompt, as JSON."""
    options = request.model.options
    names = ("tools", "functions", "response_format", "documents", "chat_template_kwargs")
    found = [request.schema, *map(options.get, names)]
    for name in ("output_config", "text"):
        if isinstance(table := options.get(name), dict):
            found.append(table.get("format"))
    return [msgspec.json.encode(definition) for definition in found if definition]


def _size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))
