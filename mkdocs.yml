site_name: hf-pcgmlm
site_description: Make small BERT-style encoders from your own text, and run them quickly
use_directory_urls: false # so that the site also opens from disk
theme:
  name: readthedocs
  highlightjs: false
hooks: [docs/site_hooks.py]
exclude_docs: |
  /*.py
  __pycache__/
not_in_nav: |
  model_cards/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            preload_modules: [pcgmlm_runtime]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            members: false
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Results: results.md
  - How-to guides:
      - few-labels.md
      - distill.md
      - downstream.md
      - deploying.md
      - trainer.md
      - comparing.md
      - budget.md
      - adapting.md
      - tokenizers.md
      - long-text.md
      - cpu.md
      - gpu.md
      - python.md
      - troubleshooting.md
  - Reference:
      - commands.md
      - flags.md
      - api.md
      - data.md
      - distill-reference.md
      - masking.md
      - model.md
      - reproducibility.md
  - The project:
      - architecture.md
      - CHANGELOG.md
      - CONTRIBUTING.md
