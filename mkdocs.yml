site_name: batchkit
strict: true
theme: readthedocs
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Getting started: index.md
  - Batches:
      - backends.md
      - collation.md
  - Loading:
      - loader.md
      - sources.md
      - files.md
      - remote.md
      - workers.md
      - resume.md
      - distributed.md
  - Integrations:
      - torch.md
      - from-torch.md
      - lightning.md
      - transformers.md
      - tensorflow.md
      - keras.md
      - jax.md
      - mxnet.md
      - gluonts.md
  - Fields:
      - images.md
      - timeseries.md
      - text.md
      - pretraining.md
      - retrieval.md
      - ops.md
  - Reference:
      - serde.md
      - performance.md
      - architecture.md
      - api.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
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
