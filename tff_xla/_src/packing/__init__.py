"""Assigns the clients to the devices, and fills a program's input buffers."""
