site_name: adablock-optax
site_description: Adam with an exact block-diagonal second moment, for Optax
site_dir: build/site
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs

markdown_extensions:
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_section_style: list
            filters: ["!^_"]

nav:
  - index.md
  - Using it:
      - installing.md
      - choosing.md
      - recipes.md
      - from-adamw.md
      - axes.md
      - memory.md
      - switching.md
      - sharding-and-checkpoints.md
      - solvers.md
      - troubleshooting.md
  - Benchmarks:
      - benchmarks/README.md
      - benchmarks/language.md
      - benchmarks/niches.md
      - benchmarks/race.md
      - benchmarks/speed.md
      - benchmarks/accelerator.md
      - benchmarks/paper.md
      - benchmarks/ada-fd.md
  - Reference:
      - api.md
      - maths.md
      - architecture.md
