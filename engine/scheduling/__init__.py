"""Sequences, their queues, and the scheduler. None of it needs torch."""
