"""Puts records into words, tables and charts. What is slower is for `compare` to say."""
