"""Runs untrusted code: one confined, capped process for each attempt at an exercise.

`runner` and `watchdog` live in the grader's process, which never imports torch. `warm` is the
process that has imported it and forks; `worker` is what each fork runs.
"""
