"""Monitor fixed cameras, and raise an event when a defect or a camera changes. Nothing here imports torch."""
