"""Following the random generators through a recording, and drawing its random numbers later."""
