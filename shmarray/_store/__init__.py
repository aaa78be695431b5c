"""What clients and the daemon agree on. Stored values outlive releases, so this only ever grows."""
