"""Build, compile and export a LightningModule, with the results of eager PyTorch."""
