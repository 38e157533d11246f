"""Compare a module under DataParallel with itself on one device, and name the cause of a gap."""

from dp_lessons.diagnosis.entry import diagnose
from dp_lessons.diagnosis.findings import Diagnosis, Finding
from dp_lessons.diagnosis.kinds import KINDS, Kind

__all__ = ["KINDS", "Diagnosis", "Finding", "Kind", "diagnose"]
