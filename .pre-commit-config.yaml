# The tools are those on the PATH: ruff comes with the `dev` extra, and clang-format from your system's packages.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix
        language: system
        types_or: [python, jupyter]
      - id: ruff-format
        name: ruff format
        entry: ruff format
        language: system
        types_or: [python, jupyter, markdown]
      - id: clang-format
        name: clang-format
        entry: clang-format -i
        language: system
        files: \.(h|cc|cu)$
