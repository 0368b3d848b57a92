"""Assigns the clients to the devices, and fills a program's input buffers.

A compiled program takes arrays of fixed shapes, while cohorts vary in size and so do
their clients' data. Read `packer` first. For each call it asks `assignments` which
device runs which client, and `input_builder` how much room each input needs. It picks
sizes that have been compiled before if they suffice. Then `buffers` copies the arrays.
"""
