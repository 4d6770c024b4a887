"""Splits a reply into reasoning, text and tool calls while it is being written."""
