"""The public functions, which are the one place where a study's stages are joined to the engine."""

from importlib.util import find_spec

from panoptes.core.errors import InputError


def require_evals() -> None:
    """Raise an error with the install command, unless the `evals` extra is installed."""
    if not all(map(find_spec, ("inspect_ai", "pymongo"))):
        raise InputError(
            "working with .eval archives needs the evals extra",
            fix='Install it with: pip install "panoptes-sweep[evals]"',
        )
