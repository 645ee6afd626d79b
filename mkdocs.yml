site_name: sb3-axiom
strict: true
theme: readthedocs
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions: [tables, fenced_code]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: sphinx
            docstring_options: {warn_unknown_params: false, warnings: false}
            docstring_section_style: list
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            merge_init_into_class: true
            members_order: source
            heading_level: 3
nav:
  - Home: README.md
  - Training: [algorithms.md, horizon.md, spaces.md, sets.md, memory.md, budgets.md, limits.md, from-sb3.md, demonstrations.md, logs.md, traps.md]
  - diagnosis.md
  - With no simulator: [live.md, from-a-log.md, one-step.md, offline.md]
  - The command line: [configs.md, commands.md]
  - Shipping: [deployment.md, c.md, formats.md]
  - Plugins:
      - plugins.md
      - plugins/traplab/README.md
      - plugins/fleet/README.md
      - plugins/extraction/README.md
      - plugins/operators/README.md
      - plugins/plants/README.md
      - plugins/munchausen/README.md
      - plugins/iql/README.md
  - Reference: [api.md, benchmarks.md, engines.md, architecture.md, CHANGELOG.md, CONTRIBUTING.md]
