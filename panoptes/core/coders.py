"""The coders that are not people, as `study.toml` declares them."""

from panoptes.core.models import ModelSpec

CoderSpec = ModelSpec
