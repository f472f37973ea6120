"""What a run shows and records. Reporters only observe."""
