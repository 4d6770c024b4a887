"""What clients replay of a conversation. A block from one protocol is understood in the others."""
