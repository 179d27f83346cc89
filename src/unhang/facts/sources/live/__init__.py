"""Views of a running job: who is who, who waits for whom, and who works."""
