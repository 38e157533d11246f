"""One call of an `nn.DataParallel` as plain data, and its pictures."""

from dp_lessons.tracing.data_parallel.recorder import trace
from dp_lessons.tracing.data_parallel.result import Trace

__all__ = ["Trace", "trace"]
