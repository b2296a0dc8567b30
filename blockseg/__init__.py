"""Blockwise segmentation of 3-D microscopy volumes far larger than memory.

The public names are those in `__init__.pyi`. They load on first use, so that a job pays only for what it runs.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
