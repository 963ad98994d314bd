"""A language model's operators: one module for each framework, and `plain` for the references."""
