"""The history as a page, a table and a picture. Charts are Vega-Lite specifications."""
