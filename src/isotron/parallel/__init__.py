"""One run on many processes: who they are, what each holds, and a short file for each way to share work."""
