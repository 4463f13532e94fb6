"""Recording the ops of a constructor on meta tensors that pass for real ones."""
