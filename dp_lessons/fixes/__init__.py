"""The reference answers, one module a lesson. The names below are fit for use in real code.

In each module, the text under `# %% <exercise id>` is that exercise's reference answer, which
`ex.solution()` shows and the build puts into the master notebook.
"""
