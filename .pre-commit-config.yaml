# The quick half of `make lint`, with the tools of the active environment.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      - id: lint-imports
        name: lint-imports
        entry: lint-imports
        language: system
        files: ^sb3_axiom/.*\.py$
        pass_filenames: false
