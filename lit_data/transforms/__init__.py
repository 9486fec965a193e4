"""Arrays to arrays: pure functions of their arguments."""
