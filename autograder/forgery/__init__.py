"""Finds code that could forge a mark. It runs in the grader's process, and runs no such code.

An answer shares a process with its check, so no verdict from that process is proof by itself. A
finding here is not proof of cheating either: it holds the notebook's marks for a person.
"""
