"""One model of a job, whatever the evidence: its ranks, their calls, and who waits for whom."""
