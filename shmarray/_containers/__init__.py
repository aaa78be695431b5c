"""Containers. Each is an object made of shared arrays, so names, references and nesting need nothing special."""
