"""`sa-yolo review`: a local web page for verifying detections and labelling images. It does not import torch."""
