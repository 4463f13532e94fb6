# The hooks use the project's own environment, which `make lint` creates.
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
        types: [python]
      - id: lint-imports
        name: import order of the packages
        entry: lint-imports
        language: system
        files: ^lightning_forge/
        pass_filenames: false
