"""Where example inputs come from, and which of their axes are dynamic."""
