seed_everything: 0
model:
  learning_rate: 3e-3
trainer:
  max_epochs: 15
  devices: 1
  default_root_dir: outputs
  log_every_n_steps: 10
  callbacks:
    - class_path: lightning_forge.MetaInit
      init_args:
        init: exact
    - class_path: lightning_forge.Compile
      init_args:
        backend: inductor
        fullgraph: true
    - class_path: lightning_forge.Export
      init_args:
        path: outputs/digits.onnx
        quantize: int8
        validate:
          val_acc: 0.01
