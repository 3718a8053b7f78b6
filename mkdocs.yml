site_name: monai-triton
site_dir: build/site
strict: true
use_directory_urls: false # so that the built pages open from the disk
exclude_docs: "*.py*"
hooks: [docs/commands.py]

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - include-markdown
  - mkdocstrings:
      handlers:
        python:
          paths: [client]
          options:
            docstring_section_style: list
            filters: ["!^_", "!^of$"]
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Home: index.md
  - Start:
      - start/install.md
      - Tutorial: start/tutorial.md
  - Guides:
      - guides/study.md
      - guides/cohorts.md
      - guides/scoring.md
      - guides/correcting.md
      - guides/cluster.md
      - guides/python.md
      - guides/your-model.md
      - guides/nnunet.md
      - guides/viewers-and-pacs.md
      - guides/deployment.md
  - Concepts:
      - concepts/request.md
      - concepts/coordinates.md
      - concepts/modes.md
      - concepts/chains.md
      - concepts/your-work.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - reference/troubleshooting.md
      - Scans and masks:
          - reference/inputs.md
          - reference/reading.md
          - reference/writing.md
      - Results:
          - reference/results-folder.md
          - reference/several-models.md
          - reference/cluster.md
          - reference/measures.md
          - reference/scores.md
          - reference/comparing.md
          - reference/review.md
          - reference/export.md
          - reference/report.md
      - Models:
          - reference/model-yaml.md
          - reference/bundles.md
          - reference/nnunet.md
          - reference/totalsegmentator.md
          - reference/recipes.md
          - reference/torchserve.md
          - reference/proof.md
          - reference/repository.md
      - Services:
          - reference/client.md
          - reference/gateway.md
          - reference/node.md
          - reference/deployment.md
          - reference/reliability.md
      - reference/wire-contract.md
      - reference/stored-formats.md
      - reference/performance.md
      - reference/not-run.md
      - reference/glossary.md
  - Project:
      - Changelog: project/changelog.md
      - project/architecture.md
      - Contributing: project/contributing.md
