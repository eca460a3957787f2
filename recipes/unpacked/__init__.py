"""A corpus's folder as it unpacks: its media, the files that label them, and its splits."""
