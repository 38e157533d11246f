"""Runs untrusted code: one confined, capped process for each run of a notebook.

| Side | Modules |
|---|---|
| The grader's process, which never imports torch | `host`, `kernel`, `watchdog` |
| The warm process, which has imported it, and its forks | `warm`, `worker`, `shell`, `checks` |
| What a fork may do | `confinement`, `paths`, `linux` |
"""
