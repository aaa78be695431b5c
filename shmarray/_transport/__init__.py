"""Moving arrays from one process to another through memory that is used again and again."""
