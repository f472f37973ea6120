"""Lists and reads the bytes of local files, URLs and the hub's datasets."""
