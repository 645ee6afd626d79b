"""All that knows of SB3's own classes, files and buffers."""
