import gc

# Importing torch and tracing allocate millions of objects, and Python's default is to collect after every 700.
gc.set_threshold(50_000)
