"""From the facts to the results, what has changed in them, and the files that show both.

| Step | Modules |
|---|---|
| Compute the results. Nothing is read or written | `compute`, `scores`, `todo`, `columns` |
| Compare them with those last published. Nothing is read or written | `changes`, `lms_grades` |
| Write them out | `publishing`, `tables`, `pages`, `formgrader_notebooks`, `lms` |
"""
