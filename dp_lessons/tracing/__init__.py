"""One call of an `nn.DataParallel` as plain data, and its pictures."""

from dp_lessons.tracing.recorder import trace
from dp_lessons.tracing.result import Trace

__all__ = ["Trace", "trace"]
