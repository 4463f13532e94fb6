"""The three entry points (export, verify and preflight), and the steps that they share."""
