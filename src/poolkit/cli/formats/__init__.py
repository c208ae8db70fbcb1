"""Each format, through the library that its field uses: `read(path, streamer)` gives a lazy `Raster`."""
