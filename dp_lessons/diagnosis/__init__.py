"""Compare a module under DataParallel with itself on one device, and name the cause of a gap."""

from dp_lessons.diagnosis.data_parallel.entry import diagnose
from dp_lessons.diagnosis.findings import Finding
from dp_lessons.diagnosis.kinds import KINDS, Kind
from dp_lessons.diagnosis.report import Diagnosis

__all__ = ["KINDS", "Diagnosis", "Finding", "Kind", "diagnose"]
