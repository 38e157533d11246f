"""Simulated CUDA devices under torch's own, unmodified DataParallel.

docs/simulator.md says what is simulated and how the modules of this package fit together.
"""

from dp_lessons.gpus.errors import NotSimulatedError
from dp_lessons.gpus.session import is_simulated, simulated_gpus, use_gpus, using_gpus

__all__ = [
    "NotSimulatedError",
    "is_simulated",
    "simulated_gpus",
    "use_gpus",
    "using_gpus",
]
