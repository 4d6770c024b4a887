"""Proposes draft tokens. Which of them count is for the target model alone to say."""
