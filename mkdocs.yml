site_name: replicax
site_description: The tf.distribute programming model on JAX
strict: true
exclude_docs: "*.py*"
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start: index.md
  - Guides:
      - Two views of a step: views.md
      - Concepts: concepts.md
      - Data: data.md
      - The training loop: training-loop.md
      - Flax and Equinox: models.md
      - Keras: keras.md
      - Sharding: sharding.md
      - Checkpoints: checkpoints.md
      - Many hosts: many-hosts.md
      - Parameter servers: parameter-servers.md
      - Debugging: debugging.md
      - Performance: performance.md
      - Notebooks: notebooks.md
      - Fine-tuning GPT-2: gpt2.md
  - Moving over:
      - From tf.distribute: from-tf-distribute.md
      - From pmap: from-pmap.md
  - Reference:
      - Errors: errors.md
      - API: api.md
      - Architecture: architecture.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - md_in_html
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options:
              warn_missing_types: false
            extensions: [docs/fence_doctests.py]
            filters: ["!^_", "!^experimental_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
