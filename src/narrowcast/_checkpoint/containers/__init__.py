"""File formats. A container holds named arrays and metadata, and knows nothing of scales."""
