"""The graphs that Dynamo captures: compiling them, and keeping their gradients equal to eager's."""
