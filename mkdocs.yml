site_name: gokern
site_dir: build/site
strict: true
theme: readthedocs

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            show_root_heading: true
            show_source: false
            filters: public

nav:
  - index.md
  - install.md
  - operations.md
  - Families:
      - ops/elementwise.md
      - ops/rows.md
      - ops/matmul.md
      - ops/quantized.md
      - ops/projections.md
      - ops/fp8.md
      - ops/experts.md
      - ops/attention.md
      - ops/conv.md
      - ops/loss.md
      - ops/reduce.md
      - ops/scan.md
      - ops/sorting.md
      - ops/indexing.md
      - ops/fft.md
      - ops/blur.md
      - ops/gray.md
  - patching.md
  - training.md
  - decoder.md
  - checkpoints.md
  - pytorch.md
  - modules.md
  - kernels.md
  - tuning.md
  - kernels-in-models.md
  - simulator.md
  - memory.md
  - process.md
  - benchmarking.md
  - performance.md
  - profiling.md
  - support.md
  - troubleshooting.md
  - api.md
  - architecture.md
  - designs.md
