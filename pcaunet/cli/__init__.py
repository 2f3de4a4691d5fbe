"""The commands: thin shells over pcaunet.workflows."""
