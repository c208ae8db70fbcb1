"""From a call to its launch: keys, caches and plans."""
