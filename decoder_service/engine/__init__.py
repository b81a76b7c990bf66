"""The step loop, the encodes that it waits for, sleep, and recovery from a lost rank."""
