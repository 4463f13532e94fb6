site_name: lightning_forge
site_description: Build, compile and export a LightningModule, with the results of eager PyTorch.
theme:
  name: material
  font: false
  features: [content.code.copy]
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - tables
  - toc:
      permalink: true
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            docstring_options:
              warn_missing_types: false
nav:
  - Quick start: index.md
  - Guides:
      - Speed up a model that you have: guides/speed-up.md
      - Fine-tune with LoRA on FSDP2: guides/lora.md
      - Ship a validated int8 classifier: guides/int8.md
      - Use a library's module: guides/library.md
      - Recipes: guides/recipes.md
  - MetaInit: meta-init.md
  - Compile: compile.md
  - Export: export-callback.md
  - Reference:
      - MetaInit: reference/meta-init.md
      - Compile: reference/compile.md
      - Export in a Trainer: reference/export-callback.md
      - Inputs, verification and publishing: export.md
      - Formats: formats.md
      - Faster ONNX files: quantization.md
      - Generation: generation.md
      - Model folders: folders.md
      - Fused layers: fused-layers.md
  - Strategies: strategies.md
  - GPUs: gpu.md
  - Other libraries: libraries.md
  - Command line: command-line.md
  - Coming from other tools: migration.md
  - Troubleshooting: troubleshooting.md
  - Benchmarks: benchmarks.md
  - API reference: api.md
  - Architecture: architecture.md
