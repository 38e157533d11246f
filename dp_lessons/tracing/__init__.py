"""What a run did, as plain data that draws itself."""

from dp_lessons.tracing.data_parallel.call_recorder import trace
from dp_lessons.tracing.data_parallel.call_trace import Trace
from dp_lessons.tracing.distributed.entry import trace_ranks
from dp_lessons.tracing.distributed.result import RankTrace
from dp_lessons.tracing.memory.memory_recorder import watch_memory
from dp_lessons.tracing.memory.memory_trace import MemoryTrace

__all__ = ["MemoryTrace", "RankTrace", "Trace", "trace", "trace_ranks", "watch_memory"]
