"""Files, directories and Hub datasets to raw records."""
