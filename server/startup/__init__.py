"""Finds, downloads and checks the models, and puts the application together."""
