"""Code with a real `assert`. In a test module, pytest rewrites it into an `if`."""


def asserted(x):
    assert x.abs().max() < 1e9
    return x
