site_name: batchkit
strict: true
use_directory_urls: false  # So the links also work where site/ is opened from the disk.
theme:
  name: material
  font: false  # The site fetches nothing from the network.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light}
extra_css: [assets/manual.css]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start:
      - Tutorial: index.md
      - concepts.md
      - moving.md
  - The loader:
      - loader.md
      - collation.md
      - workers.md
      - resume.md
      - distributed.md
  - Sources:
      - sources.md
      - files.md
      - remote.md
      - streams.md
      - mixtures.md
  - Kinds of data:
      - text.md
      - pretraining.md
      - images.md
      - audio.md
      - video.md
      - tables.md
      - timeseries.md
      - retrieval.md
  - Training:
      - backends.md
      - gpu.md
      - frameworks.md
      - transformers.md
      - gluonts.md
      - ops.md
  - Reference:
      - performance.md
      - api.md
  - Contributing:
      - contributing/architecture.md
      - contributing/formats.md
plugins:
  - search:
      # Also split code at dots and brackets, so that "ByLength" finds bk.ByLength(lengths).
      separator: '[\s\-,:;=\[\]()"/]+|\.(?!\d)|&[lg]t;'
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [tools/fence_examples.py]
            filters: ["!^_"]
            heading_level: 2
            inherited_members: true
            members_order: __all__
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
