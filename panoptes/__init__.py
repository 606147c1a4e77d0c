"""Panoptes: put factorial scenarios to language models, and learn what moved them."""

import lazy_loader

__version__ = "0.3.0"

# `__init__.pyi` lists the public names. Each is imported on first use, so that `--help` is quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
