"""Plots, drawn from records alone."""
