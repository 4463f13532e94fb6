"""What FSDP1 and ZeRO share: they train flat pieces of the weights, on which much ordinary code goes wrong."""
