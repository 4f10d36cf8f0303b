"""Problems: from a file or a data set to prompts and reference answers."""
