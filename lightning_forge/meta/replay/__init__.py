"""Computing the tensors that a recording describes, whole or in slices."""
