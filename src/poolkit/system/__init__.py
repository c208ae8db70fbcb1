"""Cores, memory and threads: what the process has from the operating system."""
