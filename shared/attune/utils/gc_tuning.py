"""Garbage collector thresholds. They are process-wide, so only entry points may set them.

With torch and shap imported, full collections take a quarter of a short command's time.
"""

import atexit
import gc

_DEFAULT_THRESHOLDS = gc.get_threshold()


def reduce_gc_frequency() -> None:
    """Make full collections rare and skip the one at exit. Young generations are collected as usual."""
    gc.set_threshold(*_DEFAULT_THRESHOLDS[:2], 1000)
    atexit.register(gc.freeze)


def restore_gc_frequency() -> None:
    """Restore the default thresholds, for a long-running process."""
    gc.set_threshold(*_DEFAULT_THRESHOLDS)
