"""The `predict` command as a resumable job: its journal, its output files and its live findings."""
