"""The statements behind an operator's questions and changes. None reads more as finished work piles up."""
