"""The registry daemon of a shmarray store. Private: run it with `shmarray daemon`."""
