"""Anyone's weights into a model: finding the file, reading it as data, matching its keys, and the report."""
