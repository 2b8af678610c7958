"""One reader for each way in which people store a data set."""
