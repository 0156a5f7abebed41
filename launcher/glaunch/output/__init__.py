"""The way from the streams of the workers to the console and the log files."""
