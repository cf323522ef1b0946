site_name: jaxform
theme:
  name: readthedocs
nav:
  - Home: index.md
  - Using it:
      - choosing.md
      - autocast.md
      - fusion.md
      - padding.md
      - experts.md
      - memory.md
      - training.md
      - generation.md
      - debugging.md
      - axes.md
      - export.md
      - harvest.md
      - invert.md
      - sparse.md
  - Writing transforms:
      - tutorial.md
      - constructs.md
      - patterns.md
      - extending.md
      - composition.md
  - About:
      - reference.md
      - measurements.md
      - architecture.md
      - contributing.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_", "^__call__$"]
            heading_level: 2
            members_order: source
            show_bases: false
            show_root_heading: true
            show_source: false
