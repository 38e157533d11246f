"""Runs untrusted code: one confined, capped process for each run of a notebook.

| Where | Modules |
|---|---|
| The grader's process, which never imports torch | `host`, `kernel`, `watchdog`, `memory` |
| The warm process, which has imported it | `warm`, `confinement`, `paths` |
| A fork of that, outside the confinement | `supervisor`, `scratch`, `linux.broker` |
| Its child, which is confined | `worker`, `shell`, `checks`, `lookout`, `integrity` |
"""
