"""Adapt a brain-MRI classifier to each hospital. `__init__.pyi` lists the API, which is imported lazily."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
