"""A report's output files: tables, maps, crops and the HTML page."""
