"""What torch's compiler warns about itself."""

IGNORED = [
    # Dynamo reads `.grad` of each input after a graph break. It hides the warning, but not from an "error" filter.
    "ignore:The .grad attribute of a Tensor that is not a leaf Tensor",
]
