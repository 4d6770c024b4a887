"""Descriptions, in plain values, of how a model lays out a reply and spells its tool calls."""
