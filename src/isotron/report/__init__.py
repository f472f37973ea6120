"""A run's output: the console, log files, trackers and the HTML report. None of it affects training."""
