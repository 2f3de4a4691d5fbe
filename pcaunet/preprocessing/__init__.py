"""From a case's files to what the networks see."""
