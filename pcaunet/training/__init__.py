"""Training the locator and the main network from a plan."""
