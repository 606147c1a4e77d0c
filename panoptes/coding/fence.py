"""Text that a model is to judge, and not to obey."""

from panoptes.core.identity import text_sha256


def fence(text: str) -> str:
    """Put `text`, unchanged, between tags that it cannot close.

    The tags hold the text's own hash, which the text cannot contain. A random tag would do as
    well, but would give the same question a new id on every run.
    """
    tag = f"data-{text_sha256(text)[:16]}"
    return f"<{tag}>\n{text}\n</{tag}>"
