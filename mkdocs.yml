site_name: convexgraph
strict: true
use_directory_urls: false # so that the site also opens from a folder
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: /source/
watch: [README.md, examples]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warn_missing_types: false }
            filters: ["!^_", "!^extra_repr$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start: index.md
  - Manual:
      - mpc.md
      - checks.md
      - control.md
      - design.md
      - logs.md
      - models.md
      - networks.md
      - extending.md
      - qp.md
  - Course:
      - Overview: course.md
      - examples/convex_layer.md
      - examples/data_poisoning.md
      - examples/adp_policy.md
      - examples/not_convex.md
      - examples/imitation.md
      - examples/fine_tuning.md
      - examples/cone_against_adam.md
      - examples/heater_placement.md
      - examples/log_to_controller.md
  - Background:
      - mathematics.md
      - results.md
      - speed.md
      - paper.md
  - Reference:
      - api.md
      - development.md
