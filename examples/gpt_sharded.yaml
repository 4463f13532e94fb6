seed_everything: 0
trainer:
  devices: 2
  max_steps: 300
  default_root_dir: outputs
  strategy:
    class_path: lightning_forge.ForgeModelParallelStrategy
  gradient_clip_val: 1.0
  callbacks:
    - class_path: lightning_forge.MetaInit
      init_args:
        init: fast
    - class_path: lightning_forge.Compile
    - class_path: lightning_forge.Export
      init_args:
        path: outputs/gpt-sharded.onnx
