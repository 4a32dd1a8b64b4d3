# `make docs` builds the manual into site/. To read it with a working search, run `.venv/bin/mkdocs serve`.
site_name: expt
site_description: A Hydra-based PyTorch experiment framework in which a run is a function of its config
use_directory_urls: false  # so that the pages also open straight from the folder

theme:
  name: readthedocs
  highlightjs: false  # it would come from another server; Pygments colours the code while the site is built
  navigation_depth: 2

# This finds the pages, also those outside docs/, and makes the navigation.
hooks: [tools/mkdocs_hooks.py]
plugins: [search]
watch: [README.md, CONTRIBUTING.md, examples]

markdown_extensions:
  - codehilite: {guess_lang: false}
  - toc: {permalink: "#"}

validation:
  omitted_files: ignore  # the pages that show a source file
  anchors: warn
  unrecognized_links: warn
