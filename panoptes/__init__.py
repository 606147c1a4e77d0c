"""Panoptes: put factorial scenarios to language models, and learn what moved them."""

__version__ = "0.1.0"
