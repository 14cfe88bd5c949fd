site_name: tianshou_like
site_dir: build/site
use_directory_urls: false # so that the pages also open from the disk
hooks: [docs/hooks.py] # adds the front page, the changelog, the API reference and the menu
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false # its fonts come from another host
  features: [navigation.sections, navigation.footer, content.code.copy]

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.escapeall
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/docstrings.py]
            docstring_style: google
            docstring_section_style: list
            docstring_options: { warnings: false } # Args lists settings that arrive through **settings
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_symbol_type_heading: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
