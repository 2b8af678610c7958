"""Records become a few frames, and tables, plots, the page and `Results` are views of them.

`reading` lists the arms, `frames` makes them tidy, `contrasts` chooses the differences, `compare` measures
them, and `ReportData` holds it all for the views.
"""
