# The hooks use the project's own environment, so they run the versions in constraints.txt.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: notebooks
        name: rebuild the notebooks
        entry: make notebooks
        language: system
        files: ^(course/source|dp_lessons/(lessons|fixes))/
        pass_filenames: false
