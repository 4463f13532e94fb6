"""What Dynamo sees of a method, and what it reports."""
