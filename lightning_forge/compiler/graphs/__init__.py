"""The graphs that Dynamo captures: deciding which may be compiled, checking them, and running them."""
