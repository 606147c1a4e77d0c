"""What `study.toml` says."""

from typing import Annotated

from msgspec import Meta, Struct

from panoptes.core.coders import CoderSpec
from panoptes.core.models import Limits, ModelSpec

SPEC_FORMAT = 1  # of every TOML file, which may state its own as `format`


class AnalysisSpec(Struct, frozen=True, forbid_unknown_fields=True):
    cluster: str = "vignette"


class StudySpec(Struct, frozen=True, forbid_unknown_fields=True):
    families: tuple[str, ...] = ()
    codebook: str | None = None
    epochs: Annotated[int, Meta(ge=1, le=1_000_000)] = 1
    seed: int = 0
    budget_usd: Annotated[float, Meta(ge=0)] | None = None
    models: dict[str, ModelSpec] = {}
    coders: dict[str, CoderSpec] = {}
    pools: dict[str, Limits] = {}
    analysis: AnalysisSpec = AnalysisSpec()
