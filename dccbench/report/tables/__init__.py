"""The tables, each as CSV, Markdown and LaTeX. views.py lists them, and columns.py declares their columns."""
