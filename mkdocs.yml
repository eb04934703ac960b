# `make docs` builds this site. Its pages fetch nothing from other hosts, and open from the file system.
site_name: rlshm
site_dir: build/site
use_directory_urls: false
strict: true

theme:
  name: readthedocs
  highlightjs: false # it would come from a CDN; Pygments colours the code instead
  navigation_depth: 3
extra_css: [site.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [tools/docs/hooks.py]

markdown_extensions:
  - attr_list
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false # read the source, and never import the package
            filters: ["!^_", "^__(len|contains|getitem|setitem|iter)__$"]
            heading_level: 3
            inherited_members: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_attribute_values: false

not_in_nav: /source/
nav:
  - index.md
  - Tutorial: guide.md
  - Features:
      - python.md
      - replay.md
      - datasets.md
      - rollouts.md
      - llm.md
      - checkpoints.md
      - gpu.md
      - moving.md
      - c.md
      - operations.md
  - Reference:
      - python-reference.md
      - c-reference.md
      - command.md
      - guarantees.md
      - limits.md
      - performance.md
      - glossary.md
      - changelog.md
  - Internals:
      - contributing.md
      - architecture.md
      - format.md
      - testing.md
