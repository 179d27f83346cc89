"""Each kind of evidence, read into the ranks that it shows."""
