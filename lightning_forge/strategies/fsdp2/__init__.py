"""FSDP2 and tensor parallelism."""
