"""What `dlbench report` writes: the history as a web page, a table or a picture."""
