"""Checks of what several ranks compute together. Every rank runs them, in step."""
