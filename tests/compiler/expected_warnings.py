"""What torch's compiler warns about itself."""

IGNORED = [
    # Dynamo reads `.grad` of each input, and instantiates a Function. It hides these, but not from an "error" filter.
    "ignore:The .grad attribute of a Tensor that is not a leaf Tensor",
    "ignore:.*should not be instantiated. Methods on autograd functions",
    # Only on a GPU.
    "ignore:TensorFloat32 tensor cores for float32 matrix multiplication",
    "ignore:The CUDA Graph is empty",
    r"ignore:\s*Online softmax is disabled",
    "ignore:Attempting to run cuBLAS, but there was no current CUDA context",
]
