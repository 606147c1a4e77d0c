site_name: Panoptes
strict: true
use_directory_urls: false
validation: { omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn }

theme:
  name: material
  font: false  # the site asks no other host for anything
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            show_if_no_docstring: true

hooks: [scripts/python_reference.py]

nav:
  - Start: [index.md, tutorial.md]
  - Kinds of study:
      - Which kind?: kinds/index.md
      - kinds/vignettes.md
      - kinds/items.md
      - kinds/choices.md
      - kinds/questionnaires.md
      - kinds/conversations.md
      - kinds/images-and-tools.md
      - kinds/imports.md
      - kinds/agents.md
  - How to:
      - how-to/run.md
      - how-to/fleet.md
      - how-to/batches.md
      - how-to/providers.md
      - how-to/code.md
      - how-to/publish.md
      - how-to/gateway.md
      - how-to/archives.md
  - Reference:
      - reference/specs.md
      - reference/commands.md
      - reference/python.md
      - reference/report.md
      - reference/formats.md
      - reference/refusals.md
      - reference/simulator.md
  - Explanation:
      - explanation/statistics.md
      - explanation/protocol.md
      - explanation/architecture.md
      - explanation/performance.md
