"""What torch's compiler warns about itself."""

IGNORED = [
    # Dynamo reads `.grad` of each input, and instantiates a Function. It hides these, but not from an "error" filter.
    "ignore:The .grad attribute of a Tensor that is not a leaf Tensor",
    "ignore:.*should not be instantiated. Methods on autograd functions",
]
