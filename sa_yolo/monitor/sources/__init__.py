"""Image sources: upload directories, snapshot URLs and streams."""
