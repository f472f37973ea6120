"""`make gpu-check`, which tests and times isotron on a GPU from a bare checkout with no network."""
