"""The accuracy and speed with which `sa-yolo report` merges and geolocates findings."""
