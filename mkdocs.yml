site_name: hijax_params
docs_dir: docs
hooks: [docs/site_files.py]
use_directory_urls: false # so that the site can be read from a folder
strict: true
validation: { omitted_files: warn, anchors: warn, unrecognized_links: warn }
theme: { name: material, font: false, features: [navigation.sections, content.code.copy] }
markdown_extensions: [tables, pymdownx.superfences, pymdownx.highlight, { toc: { permalink: true } }]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            show_if_no_docstring: true
            show_attribute_values: false
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            filters: public
            line_length: 100
            extensions: [docs/site_docstrings.py]

nav:
  - README.md
  - Start here: [docs/choosing.md, docs/freezing.md, docs/training.md, docs/trees.md]
  - Tasks:
      - docs/pruning.md
      - docs/hooks.md
      - docs/fits.md
      - docs/implicit.md
      - docs/state.md
      - docs/mixed-precision.md
      - docs/devices.md
      - docs/testing.md
  - Fine-tuning: [docs/fine-tuning.md, docs/quantization.md, docs/specialize.md]
  - Files: [docs/checkpoints.md, docs/weights.md, docs/peft.md]
  - Frameworks:
      - docs/frameworks.md
      - docs/nnx.md
      - docs/linen.md
      - docs/haiku.md
      - docs/other-libraries.md
      - docs/migrating.md
  - Reference:
      - docs/reference.md
      - docs/limits.md
      - docs/performance.md
      - docs/storage.md
      - CHANGELOG.md
      - design/README.md
not_in_nav: /design/
