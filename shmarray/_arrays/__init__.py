"""NumPy arrays over segments: dtypes, layouts, views and copies."""
