"""An agent harness whose runs survive a crash without repeating an effect."""
