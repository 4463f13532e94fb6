"""The callbacks: when things happen in a Trainer run."""
