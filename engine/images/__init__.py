"""Runs a vision tower between the text model's steps, and keeps its features."""
