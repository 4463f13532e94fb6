"""What torch's compiler warns about itself."""

IGNORED = [
    # Dynamo reads `.grad` of each input after a graph break. It hides the warning, but not from an "error" filter.
    "ignore:The .grad attribute of a Tensor that is not a leaf Tensor",
    # torch 2.11 cannot resume `outputs.append(metric(...))` after the graph break for the metric.
    "ignore:Dynamo does not know how to trace the builtin .*list.append",
    # The gradients that reach a shared block may differ in layout. That costs only compile time.
    "ignore:invoke_subgraph traced multiple backward graphs",
]
