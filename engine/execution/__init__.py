"""Runs a step on any device."""
