"""Speed benchmarks of training, prediction and the commands, most of them against Ultralytics."""
