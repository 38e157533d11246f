"""Name the cause of a fault: in a module under DataParallel, or in a job of several ranks."""

from dp_lessons.diagnosis.data_parallel.diagnose_module import diagnose
from dp_lessons.diagnosis.distributed.entry import NothingToDiagnose, diagnose_ranks
from dp_lessons.diagnosis.kinds import KINDS
from dp_lessons.diagnosis.report import Diagnosis

__all__ = [
    "KINDS",
    "Diagnosis",
    "NothingToDiagnose",
    "diagnose",
    "diagnose_ranks",
]
